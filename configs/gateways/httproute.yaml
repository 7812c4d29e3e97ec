# A Gateway API route to the Service of the Helm chart.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: tokenlane
spec:
  parentRefs:
    - name: my-gateway
  rules:
    # Only the API is exposed, and not /admin, /ui or /metrics.
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {name: tokenlane, port: 8080}
      # Envoy's default of 15 s would cut long answers. 0s turns the limit off, and leaves
      # Tokenlane's own. Add no retry and no filter that buffers the response.
      timeouts: {request: 0s}
