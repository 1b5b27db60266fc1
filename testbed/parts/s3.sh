# SeaweedFS, an S3 server that checks signatures.
s3_needs=net
S3=http://$NODE_IP:8333

s3_install() { conda_install seaweedfs seaweedfs; }

s3_up() {
    mkdir -p "$RUN/s3"
    cat >"$RUN/s3.json" <<JSON
{"identities": [{"name": "testing", "actions": ["Admin", "Read", "Write", "List", "Tagging"],
                 "credentials": [{"accessKey": "testing", "secretKey": "testing"}]}]}
JSON
    # Each bucket would take seven volumes, and a write hangs when none is left.
    # With the usual gRPC port, the master redirects its own filer to itself. The filer's two
    # connections then race, and SeaweedFS 4.18 may spin on two cores for good.
    daemon seaweedfs env WEED_MASTER_VOLUME_GROWTH_COPY_1=1 \
        "$CACHE/seaweedfs/bin/weed" server -dir="$RUN/s3" -ip=$NODE_IP -master.port.grpc=19334 \
        -master.volumeSizeLimitMB=64 -volume.max=2000 -volume.port=8334 -volume.minFreeSpace=100MiB \
        -s3 -s3.port=8333 -s3.config="$RUN/s3.json"
    wait_for seaweedfs s3_ready
}

s3_ready() { http_ok "$S3/status"; }

s3_env() { exports TESTBED_S3=$S3 AWS_ENDPOINT_URL=$S3; }
