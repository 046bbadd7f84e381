# Apply this first. Access to a scheduler's port allows code execution on its cluster, so only
# this namespace's pods and the Dask operator may connect.
apiVersion: v1
kind: Namespace
metadata:
  name: daskstack
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Bind this account to a cloud role that may use your bucket.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: daskstack
  namespace: daskstack
automountServiceAccountToken: false
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-from-inside
  namespace: daskstack
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: dask-operator
          podSelector:
            matchLabels:
              app.kubernetes.io/name: dask-kubernetes-operator
