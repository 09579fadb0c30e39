# A standing cluster for `ticrl submit` and `ticrl serve`. It needs KubeRay 1.6 or newer, and a
# ReadWriteMany volume claim named ticrl-shared. Fill in YOUR_REGISTRY first.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ticrl
spec:
  rayVersion: "2.61.0"
  # KubeRay makes a token, and keeps it in a Secret with the cluster's name.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    # Only this version publishes its limits, which TiCRL checks requests against.
    version: v2
    idleTimeoutSeconds: 600
  headGroupSpec:
    # Reach the Jobs API with `kubectl port-forward service/ticrl-head-svc 8265`.
    serviceType: ClusterIP
    enableIngress: false
    # The head runs commands, and leaves their parallel work to the workers.
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        # The group of the image's user. Without it, only root can write to a new volume.
        securityContext: &security {fsGroup: 100, fsGroupChangePolicy: OnRootMismatch}
        containers:
          - name: head
            image: &image YOUR_REGISTRY/ticrl:0.1.0
            env: &env
              - {name: TICRL_CACHE, value: /shared/cache}
            volumeMounts: &mounts
              - {name: shared, mountPath: /shared}
            resources:
              limits: {cpu: "4", memory: 16Gi}
        volumes: &volumes
          - name: shared
            persistentVolumeClaim: {claimName: ticrl-shared}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          securityContext: *security
          containers:
            - name: worker
              image: *image
              env: *env
              volumeMounts: *mounts
              resources:
                limits: {cpu: "14", memory: 28Gi}
          volumes: *volumes
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          securityContext: *security
          containers:
            - name: worker
              image: *image
              env: *env
              volumeMounts: *mounts
              resources:
                limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          volumes: *volumes
