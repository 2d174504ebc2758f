# A small cluster that needs nothing outside it: up to 8 one-core workers, and SeaweedFS for storage.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dp-sweeps
resources:
  - ../../base
  - seaweedfs.yaml
  - network-policies.yaml
images:
  - name: dp-sweeps
    newName: registry.example.com/dp-sweeps  # yours
    newTag: 0.1.0
configMapGenerator:
  - name: dp-sweeps
    behavior: merge
    literals:
      - DP_SWEEPS_WORKSPACE=s3://dp-sweeps/workspace
      - AWS_ENDPOINT_URL=http://seaweedfs:9000
      - AWS_DEFAULT_REGION=us-east-1
      - AWS_EC2_METADATA_DISABLED=true
  - name: s3-gateway
    files:
      - s3_gateway.py
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.rayClusterSpec]
