//! The DaemonSet's manifest, given to Kubernetes' own API server.

use super::{fetched, serve};
use crate::support::{Desk, until};
use anyhow::Result;
use lab::free_address;
use std::process::Command;

crate::scenarios! {
    the_api_server_accepts_the_manifest: [Alone, Integrations],
}

fn the_api_server_accepts_the_manifest(desk: &Desk) -> Result<()> {
    let (store, peer, api) = (free_address()?, free_address()?, free_address()?);
    let flags = format!(
        "--listen-client-urls=http://{store} --advertise-client-urls=http://{store} --listen-peer-urls=http://{peer}"
    );
    let _etcd = serve(desk, "conda/bin/etcd", &flags, store, "etcd.log")?;
    desk.write("tokens", "lab,lab,1,system:masters\n")?;
    desk.write("key", lab::output(Command::new("openssl").args(["genrsa", "2048"]))?)?;
    let flags = format!(
        "--etcd-servers=http://{store} --bind-address={0} --advertise-address={0} --secure-port={1} --cert-dir=certificates
        --endpoint-reconciler-type=none --token-auth-file=tokens --service-cluster-ip-range=192.0.2.0/24
        --service-account-issuer=lab --service-account-key-file=key --service-account-signing-key-file=key",
        api.ip(),
        api.port()
    );
    let _server = serve(desk, "conda/bin/kube-apiserver", &flags, api, "api.log")?;
    let kubectl = |line: &str| {
        let mut command = Command::new(fetched("conda/bin/kubectl"));
        command
            .current_dir(desk.path(""))
            .env("KUBECONFIG", "/dev/null")
            .arg(format!("--server=https://{api}"));
        lab::output(
            command
                .args(["--token=lab", "--insecure-skip-tls-verify", "--cache-dir=cache"])
                .args(line.split(' ')),
        )
    };
    until("the API", || kubectl("get --raw /readyz").is_ok())?;

    let manifest = std::fs::read_to_string(lab::repository().join("dist/daemonset.yml"))?;
    let apply = |text: &str| {
        desk.write("a.yml", text).and(kubectl("apply --validate=strict --warnings-as-errors -f a.yml"))
    };
    assert!(apply(&manifest)?.contains("daemonset.apps/cachelens created"));
    // This is the change that the manifest's comment gives for later kernels.
    let with_less = manifest
        .replace("- SYS_ADMIN", "")
        .replace("runAsUser: 0", "runAsUser: 0\n            allowPrivilegeEscalation: false");
    assert!(apply(&with_less)?.contains("daemonset.apps/cachelens configured"));
    let refusal = apply(&manifest.replace("hostPID: true", "hostPid: true")).expect_err("a misspelt field");
    assert!(refusal.to_string().contains("unknown field"), "{refusal}");
    Ok(())
}
