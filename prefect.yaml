# `prefect deploy --all` creates these deployments on the server at PREFECT_API_URL, in the work pool that
# PREFECT_DEFAULT_WORK_POOL_NAME names. Workers need the changebridge package installed, and they run in the
# directory that you deploy from, where relative paths start. See docs/orchestration.md.
name: changebridge

deployments:
  - name: augment-whu
    entrypoint: changebridge_flows.augment.augment
    parameters: {source: data/raw/WHU-CD, out: data/runs/augment-whu, dataset: WHU-CD}
  - name: augment-s2looking
    entrypoint: changebridge_flows.augment.augment
    parameters: {source: data/raw/S2Looking, out: data/runs/augment-s2looking, dataset: S2Looking}
  - name: augment-second
    entrypoint: changebridge_flows.augment.augment
    parameters: {source: data/raw/SECOND, out: data/runs/augment-second, dataset: SECOND}
  - name: augment-levir-cc
    entrypoint: changebridge_flows.augment.augment
    parameters: {source: data/raw/LEVIR-CC, out: data/runs/augment-levir-cc, dataset: LEVIR-CC}
  - name: augment-custom
    entrypoint: changebridge_flows.augment.augment
    parameters: {source: data/raw/custom, out: data/runs/augment-custom, dataset: null}
