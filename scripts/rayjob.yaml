# A KubeRay RayJob: a head without accelerators, and two nodes with four Intel GPUs each.
# Set the image, which needs Windlass, procps and the build of torch for the devices, and the claim, which all pods
# must be able to write. For NVIDIA, make the two changes marked below. Then: kubectl apply -f rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: windlass
spec:
  entrypoint: python -m trainer recipe=quickstart cluster.nodes=2 run.dir=/shared/runs/quickstart
  shutdownAfterJobFinishes: true
  backoffLimit: 5 # after an eviction or run.time_limit_s, a new cluster resumes from run.dir; any failure counts
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # it runs the driver and the reward functions, and no worker
      template:
        spec:
          terminationGracePeriodSeconds: &grace 600 # enough to finish an update and save
          containers:
            - name: ray
              image: &image your-registry/windlass:latest
              env: &env
                - {name: HF_HOME, value: /shared/huggingface}
                - {name: RAY_free_objects_period_milliseconds, value: "0"} # weights then reuse the store's memory
                - {name: RAY_worker_niceness, value: "0"} # Ray would run the workers at nice 15
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "600"} # `ray job stop` would kill the driver after 3 s
              lifecycle:
                preStop: # Kubernetes signals Ray and not the driver, so this tells the driver to save, and waits
                  exec:
                    command:
                      - sh
                      - -c
                      - pkill -f '^python -m trainer'; while pgrep -f '^python -m trainer'; do sleep 1; done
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
            terminationGracePeriodSeconds: *grace
            containers:
              - name: ray
                image: *image
                env: *env
                lifecycle:
                  preStop: # the workers stay until the driver has saved and ended them
                    exec:
                      command: [sh, -c, "while pgrep -f '^ray::.*Host'; do sleep 1; done"]
                volumeMounts: *mounts
                resources:
                  limits:
                    cpu: "16"
                    memory: 128Gi
                    gpu.intel.com/i915: "4" # gpu.intel.com/xe with the xe driver; NVIDIA: nvidia.com/gpu
            volumes: *volumes
