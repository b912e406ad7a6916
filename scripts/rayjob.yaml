# A KubeRay RayJob: a head without accelerators, and two nodes with four Intel GPUs each.
# Set the image, which needs Windlass and the build of torch for the devices, and the claim, which all pods must
# be able to write. For NVIDIA, make the two changes marked below. Then: kubectl apply -f rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: windlass
spec:
  entrypoint: python -m trainer recipe=quickstart cluster.nodes=2 run.dir=/shared/runs/quickstart
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # it runs the driver and the reward functions, and no worker
      template:
        spec:
          containers:
            - name: ray
              image: &image your-registry/windlass:latest
              env: &env
                - {name: HF_HOME, value: /shared/huggingface}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
              resources:
                limits: {cpu: "4", memory: 16Gi}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: your-shared-claim}
    workerGroupSpecs:
      - groupName: devices
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          resources: '"{\"xpu\": 4}"' # NVIDIA: num-gpus: "4"
        template:
          spec:
            containers:
              - name: ray
                image: *image
                env: *env
                volumeMounts: *mounts
                resources:
                  limits:
                    cpu: "16"
                    memory: 128Gi
                    gpu.intel.com/i915: "4" # gpu.intel.com/xe with the xe driver; NVIDIA: nvidia.com/gpu
            volumes: *volumes
