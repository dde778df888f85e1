# What `dvc repro report` runs. As it stands, that is the demo. For your own data, name its directory and the `fast` recipe.
source: data/pipeline/scenes
# Optional: a directory of unlabeled imagery. An empty string means no pool.
pool: ""

# Any setting in docs/settings.md goes into its section here. A stage reruns only when its own sections change.
settings:
  recipe: demo
  seed: 0
  method: bridge
  ratios: null
  ingest:
    leaks: refuse
  bridge:
    codec: pixels
  scout:
    rounds: 2
  synthesis:
    decoys: 0.25
  detector:
    mix: share
  verdict:
    test: true
  quality:
    extractor: pytorch-fid

# The profile that `dvc repro tables` runs. docs/experiments.md explains a profile's keys.
profile: demo

profiles:
  demo:
    about: >-
      Procedural scenes, a few steps for each network, and random weights in place of Inception and CLIP. These results
      show that every protocol runs. They say nothing about quality.
    recipe: demo
    stand_ins: true
    settings:
      ingest: {tile: 64}
      scout: {steps: 40, rounds: 1}
      bridge: {steps: 20, widths: [16, 16]}
      detector: {steps: 4, batch: 2, validations: 0, smdnet: {sampling_steps: 2}}
      quality: {samples: 16, segmenter_steps: 8}
    datasets:
      houses: {made_up: mask}
      houses-2: {of: houses, labelled: 2, bound: houses}
      elsewhere: {made_up: mask}
      classes: {made_up: classes, methods: [bridge]}
      captions: {made_up: captions, methods: [bridge]}
    detectors:
      tiny: {seeds: 2, settings: {steps: 60, batch: 8}}
    tables:
      changebridge-1: {datasets: [houses, classes, captions]}
      changebridge-2: {datasets: [houses]}
      changebridge-3: {datasets: [houses]}
      changebridge-4: {datasets: [houses], methods: [bridge]}
      changebridge-5: {datasets: [houses], methods: [bridge], cross: {houses: elsewhere}}
      smdnet-2: {datasets: [houses]}
      smdnet-3: {datasets: [houses]}
      smdnet-4: {datasets: [houses]}
      smdnet-5: {datasets: [houses]}
      smdnet-6: {datasets: [houses]}
      few-labels: {datasets: [houses-2, houses]}
      methods: {datasets: [houses], methods: [bridge, composed, copy-paste]}
      ablation: {datasets: [houses-2]}
      pools: {datasets: [houses]}

  # docs/benchmarks.md says how to build these datasets, and what each table costs.
  sample:
    about: >-
      Two benchmarks with few labels and an unlabeled pool, on samples of public datasets, so these figures do not compare
      with published ones. LEVIR-few is 64 labeled tiles of one district of LEVIR-CD (Chen and Shi, 2020), with a pool of
      794 tiles and the held-out tiles from LEVIR-MCI (Liu et al., 2024). LEVIR-generated is the same, but its synthetic
      pairs contain generated changes only, and in LEVIR-drawn the bridge draws all of them, some in pasted surroundings.
      LEVIR-no-pool has no pool, and LEVIR-singles only its later images. LEVIR-long and LEVIR-all-drawn have every label.
      EGY-few is 59 labeled tiles and a pool of 594 from EGY-BCD (Holail et al.,
      2023). "All labels" trains on the pool with its real labels. LEVIR-short is that too, for 200 steps: its rows show that
      each network trains, and rank nothing. WHU-sample, SECOND-sample and LEVIR-captions are from WHU-CD (Ji, Wei and Lu,
      2019), SECOND (Yang et al., 2021) and LEVIR-MCI. FID is from timm's Inception, not the usual one.
    fine_tuning: 0.25
    settings:
      # The last weights are kept, so validation scores are not inflated by checkpoint selection.
      detector: {validations: 0}
      quality: {extractor: timm/inception_v3.tv_in1k, samples: 192}
    datasets:
      # Each ratio is the default of `generate`: the smallest that uses every labeled and pool tile.
      LEVIR-few: {source: LEVIR-few, pool: LEVIR-pool, bound: LEVIR-all, ratio: 14, methods: [bridge], settings: {ratios: [1, 2, 3]}}
      LEVIR-all: {source: LEVIR-all}
      LEVIR-no-pool: {source: LEVIR-few, methods: [bridge]}
      LEVIR-singles: {source: LEVIR-few, pool: LEVIR-pool/B, methods: [bridge]}
      LEVIR-long: {source: LEVIR-all, methods: [bridge], settings: {detector: {steps: 6000}}}
      EGY-few: {source: EGY-few, pool: EGY-pool, bound: EGY-all, ratio: 12, methods: [bridge]}
      EGY-all: {source: EGY-all}
      LEVIR-generated:
        source: LEVIR-few
        pool: LEVIR-pool
        ratio: 14
        methods: [bridge]
        settings: {synthesis: {real_changes: false}}
      LEVIR-drawn:
        source: LEVIR-few
        pool: LEVIR-pool
        ratio: 14
        methods: [bridge]
        settings: {synthesis: {real_changes: false, neighborhoods: 0}}
      LEVIR-all-drawn: {source: LEVIR-all, ratio: 1, methods: [bridge], settings: {synthesis: {real_changes: false, neighborhoods: 0}}}
      LEVIR-short: {source: LEVIR-all, settings: {detector: {steps: 200}, verdict: {test: false}}}
      WHU-sample: {source: WHU-CD}
      SECOND-sample: {source: SECOND, methods: [bridge], settings: {bridge: {steps: 400}}}
      LEVIR-captions: {source: LEVIR-MCI, methods: [bridge], settings: {bridge: {control: text, steps: 400}}}
    detectors:
      bit: {settings: {steps: 1000}}
      stanet: {settings: {steps: 700}}
      changestar: {settings: {steps: 700}}
    tables:
      few-labels: {datasets: [LEVIR-few, EGY-few], seeds: 3}
      ablation: {datasets: [LEVIR-few], seeds: 3}
      pools: {datasets: [LEVIR-no-pool, LEVIR-singles], seeds: 3}
      methods: {datasets: [LEVIR-long]}
      changebridge-4: {datasets: [LEVIR-generated], detectors: [siamese]}
      changebridge-5:
        datasets: [LEVIR-generated, LEVIR-drawn, LEVIR-all-drawn]
        detectors: [siamese]
        cross: {LEVIR-generated: [EGY-few, WHU-sample]}
      changebridge-1: {datasets: [LEVIR-drawn, SECOND-sample, LEVIR-captions]}
      changebridge-2: {datasets: [LEVIR-few], detectors: [siamese]}
      changebridge-3: {datasets: [LEVIR-few]}
      smdnet-2: {datasets: [LEVIR-short], detectors: [fc-ef, fc-siam-diff, fc-siam-conc, changeformer-b0, smdnet]}
      smdnet-3: {datasets: [LEVIR-short]}
      smdnet-4: {datasets: [LEVIR-short]}
      smdnet-5: {datasets: [LEVIR-short]}
      smdnet-6: {datasets: [LEVIR-short]}

  paper:
    about: The whole datasets, with the papers' networks and schedules. It needs GPUs.
    recipe: paper
    seeds: 3
    settings:
      # FID estimates a covariance of 2,048 features, and is strongly biased unless the samples far outnumber them.
      quality: {samples: 10000}
    datasets:
      WHU-CD: {source: WHU-CD, ratio: 2}
      S2Looking: {source: S2Looking, ratio: 1}
      SECOND: {source: SECOND, methods: [bridge, noise-to-image]}
      LEVIR-CC: {source: LEVIR-CC, methods: [bridge, noise-to-image], settings: {bridge: {control: text}}}
      LEVIR-CD: {source: LEVIR-CD}
      LEVIR-8: {of: LEVIR-CD, labelled: 8}
      LEVIR-32: {of: LEVIR-CD, labelled: 32}
      LEVIR-128: {of: LEVIR-CD, labelled: 128}
      DSIFN-CD: {source: DSIFN-CD}
      CDD: {source: CDD}
    tables:
      changebridge-1: {datasets: [WHU-CD, S2Looking, SECOND, LEVIR-CC]}
      changebridge-2: {datasets: [WHU-CD, S2Looking]}
      changebridge-3: {datasets: [WHU-CD, S2Looking]}
      changebridge-4: {datasets: [S2Looking]}
      changebridge-5: {datasets: [WHU-CD, LEVIR-CD], cross: {LEVIR-CD: WHU-CD}}
      smdnet-2: {datasets: [LEVIR-CD, DSIFN-CD, CDD]}
      smdnet-3: {datasets: [DSIFN-CD, CDD]}
      smdnet-4: {datasets: [CDD]}
      smdnet-5: {datasets: [CDD]}
      smdnet-6: {datasets: [CDD]}
      few-labels: {datasets: [LEVIR-8, LEVIR-32, LEVIR-128, LEVIR-CD]}
      methods: {datasets: [LEVIR-32]}
