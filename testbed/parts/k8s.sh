# A one-node cluster: etcd, control plane, kubelet on its own containerd, kube-proxy
# and CoreDNS, with a default StorageClass. Pods are on 10.77.2.0/24 and services on 10.77.3.0/24.
k8s_needs=image
K8S=$RUN/k8s
K8S_BIN=$CACHE/k8s/bin

k8s_install() {
    apt_install containerd runc containernetworking-plugins conntrack
    conda_install k8s kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd coredns
}

tb_kubectl() { inside "$K8S_BIN/kubectl" --kubeconfig "$K8S/admin.conf" --request-timeout=10s "$@"; }

k8s_up() {
    mkdir -p "$K8S/cni"
    [[ -f $K8S/admin.conf ]] || k8s_credentials
    k8s_containerd
    k8s_control_plane
    k8s_node
    wait_for kubelet k8s_node_ready
    # GPUs that can be requested and scheduled; no device stands behind them.
    local gpus="{\"nvidia.com/gpu\": \"4\"}"
    quietly tb_kubectl patch node testbed --subresource=status --type=merge \
        -p "{\"status\": {\"capacity\": $gpus, \"allocatable\": $gpus}}"
    quietly tb_kubectl label --overwrite node testbed \
        nvidia.com/gpu.product=NVIDIA-L4 nvidia.com/gpu.memory=23034
    k8s_python_image
    k8s_storage
    k8s_default_queue
    wait_for kube-controller-manager tb_kubectl get serviceaccount default
    wait_for coredns k8s_ready
}

# k8s_kubeconfig NAME TOKEN NAMESPACE
k8s_kubeconfig() {
    install -m 600 /dev/stdin "$K8S/$1.conf" <<YAML
apiVersion: v1
kind: Config
current-context: testbed
contexts: [{name: testbed, context: {cluster: testbed, user: $1, namespace: $3}}]
users: [{name: $1, user: {token: "$2"}}]
clusters:
- name: testbed
  cluster:
    server: https://$NODE_IP:6443
    certificate-authority-data: $(base64 -w0 "$K8S/ca.crt")
YAML
}

# One certificate serves the API server and the kubelet; the components share the admin token.
k8s_credentials() {
    local new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365) token
    quietly "${new[@]}" -subj /CN=testbed-ca -keyout "$K8S/ca.key" -out "$K8S/ca.crt" \
        -addext keyUsage=critical,keyCertSign
    quietly "${new[@]}" -subj /O=system:masters/CN=testbed -CA "$K8S/ca.crt" -CAkey "$K8S/ca.key" \
        -keyout "$K8S/node.key" -out "$K8S/node.crt" -addext basicConstraints=CA:FALSE \
        -addext "subjectAltName=IP:$NODE_IP,IP:10.77.3.1,DNS:kubernetes.default.svc"
    quietly openssl genrsa -out "$K8S/accounts.key" 2048
    token=$(openssl rand -hex 16)
    install -m 600 /dev/stdin "$K8S/tokens.csv" <<<"$token,admin,admin,system:masters"
    k8s_kubeconfig admin "$token" default
}

k8s_containerd() {
    cat >"$K8S/cni/10-pods.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
   "ipam": {"type": "host-local", "subnet": "10.77.2.0/24"}}]}
JSON
    cat >"$K8S/containerd.toml" <<TOML
version = 2
root = "$K8S/containerd"
state = "/run/k8s-containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[grpc]
address = "$K8S/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$REGISTRY/pause:latest"
restrict_oom_score_adj = true # lowering a score needs CAP_SYS_RESOURCE
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "$K8S/cni"
[plugins."io.containerd.grpc.v1.cri".registry.mirrors."$REGISTRY"]
endpoint = ["http://$REGISTRY"]
TOML
    daemon containerd containerd --config "$K8S/containerd.toml"
}

k8s_control_plane() {
    # Data on tmpfs avoids fsync stalls. Without progress notices from this old etcd, the
    # API server's caches fall behind ("Too large resource version").
    daemon etcd "$K8S_BIN/etcd" --data-dir /run/etcd --logger zap \
        --experimental-watch-progress-notify-interval=1s
    daemon kube-apiserver "$K8S_BIN/kube-apiserver" --etcd-servers=http://127.0.0.1:2379 \
        --advertise-address=$NODE_IP --service-cluster-ip-range=10.77.3.0/24 \
        --tls-cert-file="$K8S/node.crt" --tls-private-key-file="$K8S/node.key" \
        --client-ca-file="$K8S/ca.crt" --token-auth-file="$K8S/tokens.csv" \
        --authorization-mode=RBAC --service-account-issuer=https://kubernetes.default.svc \
        --service-account-key-file="$K8S/accounts.key" \
        --service-account-signing-key-file="$K8S/accounts.key" \
        --kubelet-client-certificate="$K8S/node.crt" --kubelet-client-key="$K8S/node.key" \
        --kubelet-preferred-address-types=InternalIP \
        --feature-gates=MutatingAdmissionPolicy=true \
        --runtime-config=admissionregistration.k8s.io/v1beta1=true
    wait_for kube-apiserver tb_kubectl get --raw /readyz
    local common=(--kubeconfig="$K8S/admin.conf" --leader-elect=false --secure-port=0)
    daemon kube-controller-manager "$K8S_BIN/kube-controller-manager" "${common[@]}" \
        --service-account-private-key-file="$K8S/accounts.key" --root-ca-file="$K8S/ca.crt" \
        --flex-volume-plugin-dir="$K8S/volume-plugins" --kube-api-qps=200 --kube-api-burst=400
    daemon kube-scheduler "$K8S_BIN/kube-scheduler" "${common[@]}"
}

k8s_node() {
    # The kubelet insists on these kernel-wide values and would set them for the whole
    # machine. Show it plain files instead; protectKernelDefaults makes it never write.
    local setting file
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1; do
        file=$K8S/$(basename "${setting%=*}")
        echo "${setting#*=}" >"$file"
        inside mount --bind "$file" "/proc/sys/${setting%=*}"
    done
    cat >"$K8S/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$K8S/containerd.sock
authentication: {x509: {clientCAFile: $K8S/ca.crt}}
tlsCertFile: $K8S/node.crt
tlsPrivateKeyFile: $K8S/node.key
cgroupDriver: cgroupfs
cgroupRoot: /$CGROUP
protectKernelDefaults: true
oomScoreAdj: 0
failSwapOn: false
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
volumePluginDir: $K8S/volume-plugins
# The defaults are percentages, which a big shared disk easily falls below.
evictionHard: {memory.available: 100Mi, nodefs.available: 100Mi, imagefs.available: 100Mi}
imageGCHighThresholdPercent: 100
containerLogMonitorInterval: 3s
volumeStatsAggPeriod: 3s
YAML
    wait_for containerd test -S "$K8S/containerd.sock"
    daemon kubelet "$K8S_BIN/kubelet" --config="$K8S/kubelet.yaml" --kubeconfig="$K8S/admin.conf" \
        --root-dir="$K8S/kubelet" --node-ip=$NODE_IP
    inside ip route replace 10.77.3.0/24 dev node0 # there is no default route to carry these
    daemon kube-proxy "$K8S_BIN/kube-proxy" --kubeconfig="$K8S/admin.conf" --proxy-mode=iptables \
        --cluster-cidr=10.77.2.0/24 --conntrack-max-per-core=0 --oom-score-adj=0
    cat >"$K8S/Corefile" <<COREFILE
. {
    bind $NODE_IP
    errors
    ready 127.0.0.1:8053
    kubernetes cluster.local in-addr.arpa {
        kubeconfig $K8S/admin.conf testbed
    }
}
COREFILE
    daemon coredns "$K8S_BIN/coredns" -conf "$K8S/Corefile"
}

# The testbed's Python, under the name of the official image.
k8s_python_image() {
    local images=(inside ctr --address "$K8S/containerd.sock" --namespace k8s.io images)
    quietly "${images[@]}" pull --plain-http "$REGISTRY/python:latest"
    quietly "${images[@]}" tag --force "$REGISTRY/python:latest" "docker.io/library/python:$IMAGE_PYTHON"
}

# A default StorageClass like a cloud's, whose volumes are folders in $K8S/volumes.
#
# A namespace with the label testbed.example/no-storage-class behaves as if there were none: a
# policy takes the class off its claims. The policy covers updates too, because the volume
# controller gives the default class to any pending claim that lacks one.
k8s_storage() {
    cat >"$K8S/storage.yaml" <<YAML
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: standard
  annotations: {storageclass.kubernetes.io/is-default-class: "true"}
provisioner: testbed.example/folders
volumeBindingMode: WaitForFirstConsumer
reclaimPolicy: Delete
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: {name: no-storage-class}
spec:
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: testbed.example/no-storage-class, operator: Exists}]
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [persistentvolumeclaims]
      operations: [CREATE, UPDATE]
  matchConditions:
  - name: has-the-default-class
    expression: object.spec.?storageClassName.orValue("") == "standard"
  - name: did-not-have-it-before
    expression: oldObject == null || !has(oldObject.spec.storageClassName)
  reinvocationPolicy: IfNeeded
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: '[JSONPatch{op: "remove", path: "/spec/storageClassName"}]'
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {name: no-storage-class}
spec: {policyName: no-storage-class}
YAML
    quietly tb_kubectl apply -f "$K8S/storage.yaml"
    daemon provisioner python3 "$HERE/provisioner.py" "https://$NODE_IP:6443" \
        "$K8S/ca.crt" "$K8S/tokens.csv" "$K8S/volumes"
}

# In a namespace with the label testbed.example/default-queue, a new Job is labelled as Kueue
# labels it where there is a LocalQueue called "default".
k8s_default_queue() {
    cat >"$K8S/default-queue.yaml" <<YAML
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: {name: default-queue}
spec:
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: testbed.example/default-queue, operator: Exists}]
    resourceRules:
    - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE]}
  matchConditions:
  - name: has-no-queue
    expression: '!("kueue.x-k8s.io/queue-name" in object.metadata.labels)'
  reinvocationPolicy: Never
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: >
        [JSONPatch{op: "add", path: "/metadata/labels/kueue.x-k8s.io~1queue-name", value: "default"}]
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {name: default-queue}
spec: {policyName: default-queue}
YAML
    quietly tb_kubectl apply -f "$K8S/default-queue.yaml"
}

k8s_node_ready() {
    [[ $(tb_kubectl get node testbed \
        -o jsonpath='{.status.conditions[?(@.type=="Ready")].status}{.spec.taints}') == True ]]
}

k8s_ready() { k8s_node_ready && http_ok http://127.0.0.1:8053/ready; }

k8s_env() {
    exports KUBECONFIG="$K8S/admin.conf" TESTBED_KUBECTL="$K8S_BIN/kubectl" \
        KUBECACHEDIR="$K8S/client-cache"
}
