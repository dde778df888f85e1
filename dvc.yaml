# Outputs persist so that an interrupted stage resumes. --replace-stale replaces one made from other inputs.
vars:
  - at: data/pipeline
  - options: --settings params.yaml --replace-stale

stages:
  scenes:
    cmd: changebridge scenes --out ${at}/scenes --replace-stale
    outs:
      - ${at}/scenes
  ingest:
    cmd: changebridge ingest "${source}" --pool "${pool}" --out ${at}/real ${options}
    # The pool is optional, so it cannot be in `deps`. The command compares its inputs' hashes with the store's,
    # and later stages rerun only if the store changes.
    always_changed: true
    deps:
      - ${source}
    params: [settings.recipe, settings.ingest]
    outs:
      - ${at}/real: {persist: true}
  train:
    cmd: changebridge train ${at}/real --out ${at}/model --optional-model ${options}
    deps:
      - ${at}/real
    params: [settings.recipe, settings.seed, settings.method, settings.bridge, settings.scout]
    outs:
      - ${at}/model: {persist: true}
  generate:
    cmd: changebridge generate ${at}/real --model ${at}/model --optional-model --out ${at}/synthetic ${options}
    deps:
      - ${at}/real
      - ${at}/model
    params: [settings.recipe, settings.seed, settings.method, settings.ratios, settings.synthesis]
    outs:
      - ${at}/synthetic: {persist: true}
  compare:
    cmd: changebridge compare ${at}/real ${at}/synthetic --out ${at}/comparison ${options}
    deps:
      - ${at}/real
      - ${at}/synthetic
    params: [settings.recipe, settings.seed, settings.ratios, settings.detector, settings.verdict, settings.quality]
    outs:
      - ${at}/comparison: {persist: true}
  report:
    cmd: changebridge report ${at}/real ${at}/synthetic ${at}/comparison --out ${at}/report.html --scores results/pipeline.json
    deps:
      - ${at}/real
      - ${at}/synthetic
      - ${at}/comparison
    outs:
      - ${at}/report.html
    metrics:
      - results/pipeline.json: {cache: false}
  experiment:
    cmd: changebridge experiment ${profile} --replace-stale
    # The input directories depend on the profile, and the command itself finds the missing runs.
    always_changed: true
    params: [profiles]
    outs:
      - results/${profile}/plan.json: {cache: false, persist: true}
      - results/${profile}/records: {cache: false, persist: true}
  tables:
    cmd: changebridge tables ${profile}
    deps:
      - results/${profile}/plan.json
      - results/${profile}/records
    outs:
      - results/${profile}/README.md: {cache: false}
      - results/${profile}/tables: {cache: false}
    metrics:
      - results/${profile}/metrics.json: {cache: false}

plots:
  - Gain against R:
      x: ratio
      y: {"results/${profile}/tables/changebridge-2.csv": gain}
      template: scatter
  - F1 against labelled scenes:
      x: scenes
      y: {"results/${profile}/tables/few-labels.csv": f1}
      template: scatter
