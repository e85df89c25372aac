# shellcheck shell=bash
# Starts a Kubernetes control plane on loopback, inside the namespaces of ci/hosts.sh.

# start_control_plane KUBELET_PY OUTRIGGER: keeps its files in the working folder.
start_control_plane() {
    local server=https://127.0.0.1:6443 certificate=$PWD/certificates/apiserver.crt token
    token=$(outrigger token)
    echo "$token,admin,admin,system:masters" >tokens.csv
    openssl genrsa -out accounts.key 2048 2>/dev/null
    etcd --data-dir etcd --listen-client-urls http://127.0.0.1:2379 \
        --advertise-client-urls http://127.0.0.1:2379 >etcd.log 2>&1 &
    # The stand-in's nodes send no heartbeats, so nothing may taint them for that.
    kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certificates \
        --bind-address 127.0.0.1 --advertise-address 192.0.2.254 --endpoint-reconciler-type none \
        --service-cluster-ip-range 203.0.113.0/24 --token-auth-file tokens.csv \
        --service-account-issuer "$server" --service-account-key-file accounts.key \
        --service-account-signing-key-file accounts.key \
        --disable-admission-plugins TaintNodesByCondition >apiserver.log 2>&1 &

    export KUBECONFIG=$PWD/kubeconfig
    {
        kubectl config set-cluster test --server "$server" --certificate-authority "$certificate"
        kubectl config set-credentials admin --token "$token"
        kubectl config set-context test --cluster test --user admin --namespace training
        kubectl config use-context test
    } >/dev/null
    await "the API server" kubectl get --raw /readyz

    local flags=(--kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0)
    kube-controller-manager "${flags[@]}" --controllers \
        job,garbagecollector,endpointslice,serviceaccount,persistentvolume-binder,pvc-protection \
        >controllers.log 2>&1 &
    kube-scheduler "${flags[@]}" >scheduler.log 2>&1 &
    /usr/bin/python3 -B "$1" "$server" "$certificate" "$token" "$2" >kubelet.log 2>&1 &

    kubectl create namespace training >/dev/null
    kubectl label namespace training pod-security.kubernetes.io/{enforce,warn}=restricted >/dev/null
    await "the controllers" kubectl get serviceaccount default
}
