apiVersion: v1
kind: Service
metadata:
  name: seaweedfs
spec:
  selector: {app.kubernetes.io/name: seaweedfs}
  ports:
    - {name: s3, port: 9000, targetPort: s3}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: seaweedfs
spec:
  serviceName: seaweedfs
  selector:
    matchLabels: {app.kubernetes.io/name: seaweedfs}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: seaweedfs
        dp-sweeps/s3-server: "true"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: seaweedfs
          # Before 4.34, a key could read outside its prefix (CVE-2026-54917 and CVE-2026-55874).
          image: chrislusf/seaweedfs:4.53
          command:
            - sh
            - -euc
            - |
              if [ ! -d /data/filerldb2 ] && getent hosts minio; then
                echo "This namespace has a MinIO store, and a new store would have an empty ledger." \
                  "Apply k8s/overlays/cpu-minio, or move the store as docs/reference/cluster.md describes." >&2
                exit 1
              fi
              workspace=${DP_SWEEPS_WORKSPACE#s3://}
              bucket=${workspace%%/*}
              artifacts=$workspace/mlflow-artifacts
              cat >/tmp/identities.json <<JSON
              {"identities": [
                {"name": "dp-sweeps",
                 "credentials": [{"accessKey": "$RAY_AWS_ACCESS_KEY_ID", "secretKey": "$RAY_AWS_SECRET_ACCESS_KEY"}],
                 "actions": ["Read:$bucket", "Write:$bucket", "List:$bucket", "Tagging:$bucket"]},
                {"name": "mlflow",
                 "credentials": [{"accessKey": "$MLFLOW_AWS_ACCESS_KEY_ID", "secretKey": "$MLFLOW_AWS_SECRET_ACCESS_KEY"}],
                 "actions": ["Read:$artifacts/*", "Write:$artifacts/*", "List:$artifacts/*"]}
              ]}
              JSON
              admin() { echo "$@" | weed shell -master=127.0.0.1:9333 -filer=127.0.0.1:8888; }
              until admin s3.bucket.list | grep -qw "$bucket"; do
                admin s3.bucket.create -name "$bucket" || sleep 1
              done &
              # Most of its ports ask for no key, and S3's cannot be opened alone, so all are on loopback.
              # Unless the master's gRPC port is named, 4.18's filer reconnects, which can leave a core spinning.
              exec weed server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.port.grpc=19333 \
                -master.peers=none -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0 \
                -s3 -s3.port=8333 -s3.port.iceberg=0 -s3.config=/tmp/identities.json
          envFrom:
            - configMapRef: {name: dp-sweeps}
            - {prefix: RAY_, secretRef: {name: dp-sweeps-s3}}
            - {prefix: MLFLOW_, secretRef: {name: dp-sweeps-mlflow-s3}}
          readinessProbe:  # through the gateway
            httpGet: &health {path: /healthz, port: 9000}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: *health
            initialDelaySeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 1Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
        - name: gateway  # passes each answer on once the volume is synced
          image: python:3.11.14-slim-trixie
          command: [python, /gateway/s3_gateway.py, seaweedfs]
          ports:
            - {name: s3, containerPort: 9000}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext: *confined
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: gateway, mountPath: /gateway, readOnly: true}
      volumes:
        - {name: gateway, configMap: {name: s3-gateway}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
