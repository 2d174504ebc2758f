apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: dp-sweeps
spec:
  rayVersion: 2.61.0  # as in constraints.txt
  authOptions:
    mode: token
    secretName: dp-sweeps  # its key `auth_token`
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    resources:
      requests: {cpu: 100m, memory: 512Mi}
      limits: {cpu: "1", memory: 1Gi}
    securityContext: &confined
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
      - &home {name: home, mountPath: /home/dp-sweeps}  # for ~/.cache and ~/.local/state
      - &tmp {name: tmp, mountPath: /tmp}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # the head runs each job's driver, and no training
      object-store-memory: "500000000"
    template:
      metadata:
        labels: &labels
          dp-sweeps/storage: "true"  # the overlay's network policy lets these reach S3
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        serviceAccountName: dp-sweeps-head
        enableServiceLinks: false
        securityContext: &non-root
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray-head
            image: dp-sweeps
            envFrom: &settings
              - configMapRef: {name: dp-sweeps}
              - secretRef: {name: dp-sweeps-s3, optional: true}
              - secretRef: {name: dp-sweeps-hub, optional: true}  # HF_TOKEN, for a gated or private model
            env:  # only a driver talks to MLflow
              - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
              - {name: MLFLOW_TRACKING_USERNAME, value: admin}
              - name: MLFLOW_TRACKING_PASSWORD
                valueFrom:
                  secretKeyRef: {name: dp-sweeps, key: mlflow-password}
            ports:  # KubeRay makes the Service dp-sweeps-head-svc from these
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            readinessProbe:
              httpGet: {path: /api/gcs_healthz, port: 8265}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 12
            livenessProbe: &alive  # patient, since a busy node answers late
              httpGet: &raylet {path: /api/local_raylet_healthz, port: 52365}
              initialDelaySeconds: 30
              timeoutSeconds: 10
              failureThreshold: 30
            resources:
              requests: {cpu: "1", memory: 6Gi}
              limits: {cpu: "2", memory: 6Gi}
            securityContext: *confined
            volumeMounts: &mounts
              - *home
              - *tmp
              - {name: shared-memory, mountPath: /dev/shm}
        volumes: &volumes
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
          - {name: home, emptyDir: {}}
          - {name: tmp, emptyDir: {}}
  workerGroupSpecs:
    # No `replicas`: it is the autoscaler's, and applying this file again would reset it.
    - groupName: workers
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        object-store-memory: "500000000"
      template:
        metadata:
          labels: *labels
        spec:
          serviceAccountName: dp-sweeps
          enableServiceLinks: false
          securityContext: *non-root
          containers:
            - name: ray-worker
              image: dp-sweeps
              envFrom: *settings
              readinessProbe:
                httpGet: *raylet
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 12
              livenessProbe: *alive
              resources:  # KubeRay gives Ray these limits as the node's size
                requests: {cpu: "1", memory: 3Gi}
                limits: {cpu: "1", memory: 3Gi}
              securityContext: *confined
              volumeMounts: *mounts
          volumes: *volumes
