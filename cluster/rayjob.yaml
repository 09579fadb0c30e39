# One run on a cluster of its own, which is removed afterwards. It needs KubeRay 1.6 or newer, and
# a ReadWriteMany volume claim named ticrl-shared. Fill in YOUR_REGISTRY and the paths first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ticrl-run
spec:
  # Ray starts an entrypoint with one thread. Set this to the CPU limit of a worker pod.
  entrypoint: env OMP_NUM_THREADS=6 ticrl run /shared/scans --out /shared/runs/scans
  # The classifier trains in the command's own process, so that holds a GPU.
  entrypointNumGpus: 1
  runtimeEnvYAML: |
    env_vars:
      TICRL_CACHE: /shared/cache
  # A retry runs the same command, which resumes.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      serviceType: ClusterIP
      enableIngress: false
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          # The group of the image's user. Without it, only root can write to a new volume.
          securityContext: &security {fsGroup: 100, fsGroupChangePolicy: OnRootMismatch}
          containers:
            - name: head
              image: &image YOUR_REGISTRY/ticrl:0.1.0
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template:
          spec:
            securityContext: *security
            containers:
              - name: worker
                image: *image
                volumeMounts:
                  - {name: shared, mountPath: /shared}
                resources:
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            volumes:
              - name: shared
                persistentVolumeClaim: {claimName: ticrl-shared}
