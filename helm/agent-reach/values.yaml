# One image serves as the sidecar, the injector and the policy check.
image:
  # Required. Build it from the Containerfile and push it where the cluster can pull it.
  repository: ""
  # Defaults to the chart's appVersion.
  tag: ""
  # Takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
# Names of Secrets, which must exist in the release's namespace and in each of `namespaces`.
imagePullSecrets: []

# Where agents run. Each must exist, and gets the policies and the sidecars' Secret. Defaults to the release's.
namespaces: []

# The text of the default policy: --set-file policy=policy.yaml. Left empty, the well-known model hosts are routes.
# It is text because Helm would sort a mapping's keys, and the audit and `reach check` cite line numbers.
policy: ""
# More policies, by the name of their ConfigMap. A pod picks one with the annotation agent-reach.io/policy.
policies: {}
# Files to put beside every policy, by name, such as a route's ca_file.
policyFiles: {}
# Run `reach check` on the policies before an install or upgrade changes anything.
checkPolicies: true

sidecar:
  # transparent, or proxy where Pod Security is enforced. A pod can choose with the annotation agent-reach.io/mode.
  mode: transparent
  # Left empty, the injector's defaults apply.
  resources: {}

# Both are generated at the first install if left empty, and then kept.
adminToken: ""
hashKey: ""
# A Secret of your own in each of `namespaces`, with admin-token, hash-key and store-url. The chart then makes none.
# The bundled Valkey reads valkey-password from the Secret of this name in the release's namespace.
existingSecret: ""

# redis:// or rediss://, in place of the bundled Valkey.
externalStoreUrl: ""

valkey:
  enabled: true
  image: docker.io/valkey/valkey:9.1.0
  # Generated at the first install if left empty, and then kept.
  password: ""
  storage: 2Gi
  # Left empty, the cluster's default.
  storageClass: ""
  # Past this it refuses new records. Keep it well under the memory limit, since rewriting its log forks the server.
  maxmemory: 256mb
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 640Mi}
  networkPolicy: true
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []

injector:
  # While none is ready, no labelled pod can be created.
  replicas: 2
  resources:
    requests: {cpu: 20m, memory: 96Mi}
    limits: {memory: 256Mi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []

certManager:
  # Have cert-manager issue the injector's certificate. Otherwise the chart makes one that lasts ten years.
  enabled: false
  # An issuer that fills in ca.crt. Left empty, the chart makes a private CA with cert-manager.
  issuerRef: {}

podMonitor:
  # Needs the Prometheus Operator.
  enabled: false
  interval: 30s
  labels: {}

dashboard:
  # A ConfigMap for Grafana's dashboard sidecar, which finds it by these labels.
  enabled: true
  labels: {grafana_dashboard: "1"}

alerts:
  # Needs the Prometheus Operator, and podMonitor or a scrape of your own that adds `namespace` and `pod`.
  enabled: false
  labels: {}
  # Names of alerts to leave out.
  disabled: []
  # One of 10, 15, 25, 50 and 100.
  sessionCalls: 10
  # A surge is this many times the last hour's rate, and at least this many calls a minute.
  surgeFactor: 3
  surgeCallsPerMinute: 30
  # The share of a tool's calls that are invalid, over 30 minutes with at least `invalidMinCalls`.
  invalidRate: 0.15
  invalidMinCalls: 20

clusterDomain: cluster.local
