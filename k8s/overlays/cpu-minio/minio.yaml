apiVersion: v1
kind: Service
metadata:
  name: minio
spec:
  selector: {app.kubernetes.io/name: minio}
  ports:
    - {name: s3, port: 9000, targetPort: s3}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: minio
spec:
  serviceName: minio
  selector:
    matchLabels: {app.kubernetes.io/name: minio}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: minio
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
        - name: minio
          image: quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z
          command:  # on one drive, a folder is a bucket
            - sh
            - -ec
            - |
              mkdir -p /data/buckets/dp-sweeps
              artifacts=${DP_SWEEPS_WORKSPACE#s3://}/mlflow-artifacts
              cat >/tmp/mlflow.json <<JSON
              {"Version": "2012-10-17", "Statement": [
                {"Effect": "Allow", "Resource": "arn:aws:s3:::$artifacts/*",
                 "Action": ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]},
                {"Effect": "Allow", "Resource": "arn:aws:s3:::${artifacts%%/*}", "Action": "s3:ListBucket",
                 "Condition": {"StringLike": {"s3:prefix": "${artifacts#*/}/*"}}}
              ]}
              JSON
              export MC_HOST_own="http://$MINIO_ROOT_USER:$MINIO_ROOT_PASSWORD@127.0.0.1:8333"
              until mc admin policy create own mlflow /tmp/mlflow.json &&
                printf '%s\n' "$MLFLOW_AWS_ACCESS_KEY_ID" "$MLFLOW_AWS_SECRET_ACCESS_KEY" | mc admin user add own &&
                mc admin policy attach own mlflow --user "$MLFLOW_AWS_ACCESS_KEY_ID"
              do sleep 1; done >/dev/null &
              exec minio server --address 127.0.0.1:8333 --certs-dir /tmp/certs /data/buckets
          envFrom:
            - configMapRef: {name: dp-sweeps}
            - {prefix: MLFLOW_, secretRef: {name: dp-sweeps-mlflow-s3}}
          env:
            - name: MINIO_ROOT_USER
              valueFrom:
                secretKeyRef: {name: dp-sweeps-s3, key: AWS_ACCESS_KEY_ID}
            - name: MINIO_ROOT_PASSWORD
              valueFrom:
                secretKeyRef: {name: dp-sweeps-s3, key: AWS_SECRET_ACCESS_KEY}
            - {name: MINIO_BROWSER, value: "off"}
            - {name: MINIO_UPDATE, value: "off"}
            - {name: HOME, value: /tmp}
          readinessProbe:  # through the gateway
            httpGet: {path: /minio/health/cluster, port: 9000}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /minio/health/live, port: 9000}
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
          command: [python, /gateway/s3_gateway.py, minio]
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
