# Llama 2 7B on one to four spot nodes of 8 GPUs, which come and go. Set the image, the bucket and the two node
# selectors (these are Karpenter's), give the service account access to the bucket, then:
#   kubectl create secret generic packtrain-ray --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f recipes/jobs/kuberay.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: packtrain
spec:
  entrypoint: >-
    packtrain train llama2-7b-tp1-dp8 parallel.tensor=8 'parallel.data=[1,4]' parallel.sequence=true
    run.dir=s3://my-bucket/llama2-7b
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "600"
  backoffLimit: 3  # a retry gets a new cluster, and continues from the last checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: &image packtrain:0.1.0
          env: &environment
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: packtrain-ray, key: token}
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 120
      env: *environment
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # it runs the driver and no ranks
      template:
        spec:
          nodeSelector: {karpenter.sh/capacity-type: on-demand}
          containers:
            - name: ray-head
              image: *image
              env: *environment
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8080}
              resources:
                limits: {cpu: "8", memory: 32Gi}
    workerGroupSpecs:
      - groupName: spot-gpus
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            nodeSelector: {karpenter.sh/capacity-type: spot}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            terminationGracePeriodSeconds: 110
            containers:
              - name: ray-worker
                image: *image
                env: *environment
                resources:
                  limits: {cpu: "88", memory: 1000Gi, nvidia.com/gpu: "8"}  # snapshots live in this memory
