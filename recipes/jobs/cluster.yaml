# Ray's cluster launcher on AWS: a small head, and up to four spot nodes of 8 A100s with EFA. Set:
#   - the image, built with EFA, and a machine image with Docker and NVIDIA's and EFA's drivers;
#   - a subnet, and a security group that lets in SSH and all traffic from itself, and lets all out to itself too;
#   - two instance profiles that may write the run's bucket. The head's must also start and end EC2 instances, and
#     have iam:PassRole for the workers' role, which Ray's default profile lacks.
# Then:
#   ray up recipes/jobs/cluster.yaml
#   ray dashboard recipes/jobs/cluster.yaml    # forwards the dashboard to 127.0.0.1:8265
#   packtrain submit llama2-7b-tp4-dp2 'parallel.devices=[8,32]' run.dir=s3://my-bucket/runs/llama2-7b
# A new head resumes the interrupted runs in the folder that head_start_ray_commands names, so set that too. AWS does not
# replace a lost head by itself. This command does, and leaves a living one running, so run it from cron:
#   ray up --yes --no-restart recipes/jobs/cluster.yaml
cluster_name: packtrain
max_workers: 4
idle_timeout_minutes: 5
provider: {type: aws, region: us-east-1, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}
docker:
  image: packtrain:0.1.0
  container_name: packtrain
  run_options: ["--ulimit nofile=65536:65536", "--ulimit memlock=-1"]
  # Ray only chooses NVIDIA's runtime, which shows no GPU to an image that does not ask for one.
  worker_run_options: ["--gpus all", "--device /dev/infiniband"]
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the driver and no ranks
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image ami-00000000000000000
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500}}
      IamInstanceProfile: {Name: packtrain-head}
      SubnetIds: [&subnet subnet-00000000000000000]
      SecurityGroupIds: &groups [sg-00000000000000000]
  spot_gpus:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 96, GPU: 8}
    node_config:
      InstanceType: p4de.24xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: packtrain-worker}
      # With several cards a node gets no public address, so it needs a NAT gateway or endpoints to reach the image
      # and the bucket.
      NetworkInterfaces:
        - {NetworkCardIndex: 0, DeviceIndex: 0, InterfaceType: efa, SubnetId: *subnet, Groups: *groups}
        - {NetworkCardIndex: 1, DeviceIndex: 1, InterfaceType: efa, SubnetId: *subnet, Groups: *groups}
        - {NetworkCardIndex: 2, DeviceIndex: 1, InterfaceType: efa, SubnetId: *subnet, Groups: *groups}
        - {NetworkCardIndex: 3, DeviceIndex: 1, InterfaceType: efa, SubnetId: *subnet, Groups: *groups}
# Every node needs the token of the machine that submits; `ray get-auth-token --generate` makes one.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  # ~/.packtrain-webhook: ~/.packtrain-webhook    # a file with the URL for PACKTRAIN_WEBHOOK
setup_commands: []  # the image has everything
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    PACKTRAIN_WEBHOOK=$(cat ~/.packtrain-webhook 2>/dev/null)
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  # For a minute after its loss, a driver on another machine still counts as running.
  - sleep 60; packtrain resume s3://my-bucket/runs || true
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
  # To drain a node when EC2 gives notice, rather than lose it two minutes later, add this with the address of EC2's
  # instance metadata service:
  # - RAY_ADDRESS=$RAY_HEAD_IP:6379 nohup packtrain watch-spot --metadata-address URL > ~/watch-spot.log 2>&1 &
