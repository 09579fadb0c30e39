# ray up cluster/launcher-aws.yaml        Fill in YOUR_REGISTRY and YOUR_AMI first, and deploy
#                                         launcher-aws-iam.yaml.
# ray dashboard cluster/launcher-aws.yaml Tunnels the Jobs API to http://127.0.0.1:8265.
cluster_name: ticrl
# `ray up` copies this machine's token to every node, and makes one if there is none.
auth_mode: token
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  # A stopped node's disk would keep the documents that it has seen.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: YOUR_REGISTRY/ticrl:0.1.0
  container_name: ticrl

head_node_type: head
available_node_types:
  head:
    # The head runs commands, and leaves their parallel work to the workers.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      # Without a profile, Ray grants the head full EC2 and S3 access, and the workers none.
      IamInstanceProfile: {Name: ticrl-head}
      # An Ubuntu image with Docker, a current NVIDIA driver and the NVIDIA container toolkit.
      ImageId: &machine_image YOUR_AMI
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, Encrypted: true}
  cpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      IamInstanceProfile: {Name: ticrl-worker}
      ImageId: *machine_image
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 1
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    docker:
      worker_run_options: [--gpus=all]
    node_config:
      InstanceType: g5.2xlarge
      IamInstanceProfile: {Name: ticrl-worker}
      ImageId: *machine_image
      BlockDeviceMappings: *disk

# The image holds everything. Ray's defaults would install another Ray over it.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# `ray up` exports OMP_NUM_THREADS=1, which would limit every worker to one thread.
head_start_ray_commands:
  - ray stop
  - >-
    unset OMP_NUM_THREADS; ulimit -n 65536;
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - unset OMP_NUM_THREADS; ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
