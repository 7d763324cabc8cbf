# Llama 2 7B on one to four spot nodes of 8 GPUs, which come and go. It needs KubeRay 1.7. Set the image, the bucket,
# the node selectors (these are Karpenter's) and the name of your RDMA devices. Then:
#   kubectl create serviceaccount packtrain    # and give it access to the bucket, as with EKS Pod Identity
#   kubectl create secret generic packtrain-ray --from-literal=auth_token="$(openssl rand -hex 32)"
#   kubectl create secret generic packtrain-webhook --from-literal=PACKTRAIN_WEBHOOK=URL    # optional
#   kubectl apply -f recipes/jobs/kuberay.yaml
# The operator does not retry a job whose head has been unreachable for RAYJOB_STATUS_CHECK_TIMEOUT_SECONDS. Set that
# variable of the operator above the time that your cluster needs to give the head a new node.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: packtrain
spec:
  entrypoint: >-
    packtrain train llama2-7b-tp1-dp8 'parallel={devices: [8, 32]}'
    train.device=cuda run.dir=s3://my-bucket/llama2-7b --restarts=10
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "600"
  # --restarts covers a lost driver, and this a lost head: a retry gets a new cluster, which continues the run.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      nodeSelector: &on_demand {karpenter.sh/capacity-type: on-demand}
      containers:
        - name: submitter
          image: &image packtrain:0.1.0
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay gives the token to every pod, and needs it itself to ask how the job is doing.
    authOptions: {mode: token, secretName: packtrain-ray}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 120
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # it runs the driver and no ranks
      template:
        spec:
          serviceAccountName: packtrain
          nodeSelector: *on_demand
          terminationGracePeriodSeconds: 630
          containers:
            - name: ray-head
              image: *image
              env:
                # Ray drains a node on SIGTERM, but by default for only 30 seconds.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "600"}
              envFrom:
                - secretRef: {name: packtrain-webhook, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: report, containerPort: 8365}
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
          metadata:
            annotations: {ray.io/overwrite-container-cmd: "true"}
          spec:
            serviceAccountName: packtrain
            nodeSelector: {karpenter.sh/capacity-type: spot}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            terminationGracePeriodSeconds: 600  # time to write the snapshots when a retry deletes the cluster
            containers:
              - name: ray-worker
                image: *image
                # Ray ends on a worker that has lost its head. The container must stay up until Packtrain's rescuer has
                # written the node's snapshots to the bucket.
                command: [/bin/bash, -c]
                args:
                  - |
                    ulimit -n 65536
                    trap 'kill -TERM $ray' TERM
                    eval "exec $KUBERAY_GEN_RAY_START_CMD" &
                    ray=$!
                    while kill -0 $ray 2>/dev/null; do wait $ray; status=$?; done
                    while grep -qsa 'packtrain/node/[r]escuer' /proc/[0-9]*/cmdline; do sleep 1; done
                    exit $status
                env:
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "100"}
                securityContext:
                  capabilities: {add: [IPC_LOCK]}  # RDMA pins memory
                resources:
                  limits:
                    cpu: "88"
                    memory: 1000Gi  # snapshots live here
                    nvidia.com/gpu: "8"
                    vpc.amazonaws.com/efa: "4"  # for InfiniBand, your RDMA device plugin's resource
