# The papers' own values, in percent where that applies. Each row lists its datasets in the order of `datasets`, and
# each dataset its values in the order of `columns`. Rows take our labels, so "bridge" is the paper's ChangeBridge.
changebridge-1:
  source: ChangeBridge, Table 1
  errata: >-
    The table prints the same FID and IS for UNITE on SECOND as on WHU-CD; its text gives an FID of 162.70, which stands
    here. Its CosSim is not defined, and is far above usual CLIP values, so it does not compare with our cosine. Its FID
    sample count is not stated.
  datasets: [WHU-CD, S2Looking, SECOND, LEVIR-CC]
  columns: [fid, is, alignment]
  rows:
    real data: [[null, null, 81.30], [null, null, 82.47], [null, null, 76.19], [null, null, 0.89]]
    bridge: [[39.23, 6.35, 77.96], [59.25, 4.62, 79.33], [98.42, 5.57, 73.46], [67.23, 4.63, 0.86]]
    UNITE: [[96.81, 5.76, 69.38], [197.57, 3.98, 72.61], [162.70, null, 70.22], null]
    ControlNet: [[52.08, 5.12, 74.54], [94.68, 4.56, 75.20], [120.81, 3.31, 72.30], null]
    DreamBooth: [null, null, null, [275.64, 1.52, 0.78]]
    ELITE: [null, null, null, [102.08, 3.34, 0.84]]
changebridge-2:
  source: ChangeBridge, Table 2
  errata: >-
    Its prose swaps the best ratios, which are 2 on WHU-CD and 1 on S2Looking. Most of its IoUs do not follow from their F1.
  datasets: [WHU-CD, S2Looking]
  columns: [f1, iou]
  rows:
    bit: [[83.98, 72.39], [62.74, 46.94]]
    bit + bridge, R = 1: [[85.06, 73.21], [64.05, 48.11]]
    bit + bridge, R = 2: [[86.27, 74.65], [63.96, 48.03]]
    bit + bridge, R = 3: [[84.98, 73.40], [63.22, 47.45]]
changebridge-3:
  source: ChangeBridge, Table 3
  errata: In 16 of the 20 pairs of its Tables 2 and 3, F1 is not 2 IoU / (1 + IoU), by up to 1.3.
  datasets: [WHU-CD, S2Looking]
  columns: [f1, iou]
  rows:
    stanet: [[69.37, 53.11], [57.22, 40.81]]
    stanet + bridge: [[70.89, 55.42], [58.14, 42.30]]
    bit: [[83.98, 72.39], [62.74, 46.94]]
    bit + bridge: [[86.27, 74.65], [64.05, 48.11]]
    changestar: [[84.16, 74.02], [66.30, 49.75]]
    changestar + bridge: [[87.04, 77.13], [68.57, 51.36]]
    changeformer: [[85.05, 74.92], [65.76, 48.99]]
    changeformer + bridge: [[87.43, 77.04], [68.01, 50.69]]
changebridge-4:
  source: ChangeBridge, Table 4
  datasets: [S2Looking]
  columns: [f1]
  rows:
    changestar: [[66.30]]
    changestar + bridge: [[69.04]]
    changestar + copy-paste: [[66.70]]
    changestar + inpainting: [[66.30]]
    changestar + Changen: [[67.10]]
    changestar + Changen2: [[67.30]]
    changestar + UNITE: [[67.89]]
    changestar + ControlNet: [[68.02]]
changebridge-5:
  source: ChangeBridge, Table 5
  errata: It does not say which real labels its generators saw.
  datasets: [WHU-CD]
  columns: [f1]
  rows:
    changestar + bridge: [[79.25]]
    changestar + copy-paste: [[3.80]]
    changestar + inpainting: [[21.80]]
    changestar + Changen: [[26.60]]
    changestar + Changen2: [[76.30]]
    changestar + UNITE: [[78.14]]
    changestar + ControlNet: [[78.92]]
smdnet-2:
  source: SMDNet, Table II
  errata: >-
    SMDNet's own precision and recall give an F1 of 89.17 on LEVIR-CD, and IoUs of 79.35 on DSIFN-CD and 78.94 on CDD.
    The paper splits crops at random, which puts one scene on both sides.
  datasets: [LEVIR-CD, DSIFN-CD, CDD]
  columns: [precision, recall, f1, iou, oa]
  rows:
    fc-ef: [[86.91, 80.17, 83.40, 71.53, 98.39], [72.61, 52.73, 61.09, 43.98, 88.59], [80.81, 64.39, 71.67, 55.85, 85.85]]
    fc-siam-diff: [[89.53, 83.31, 86.31, 75.92, 98.67], [59.67, 65.71, 62.54, 45.50, 86.63], [85.44, 63.28, 72.71, 57.12, 87.27]]
    fc-siam-conc: [[91.99, 76.77, 83.69, 71.96, 98.49], [66.45, 54.21, 59.71, 42.56, 87.57], [82.07, 64.73, 72.38, 56.71, 84.56]]
    stanet: [[83.81, 91.00, 87.26, 77.40, 98.66], [67.71, 61.68, 64.56, 47.66, 88.49], [89.37, 65.02, 75.27, 60.35, 82.58]]
    ifnet: [[94.02, 82.93, 88.13, 78.77, 98.87], [67.86, 53.94, 60.10, 42.96, 87.83], null]
    snunet: [[89.18, 87.17, 88.16, 78.83, 98.82], [60.60, 72.89, 66.18, 49.45, 87.34], null]
    bit: [[89.24, 89.37, 89.31, 80.68, 98.92], [68.36, 70.18, 69.26, 52.97, 89.41], [92.04, 72.03, 80.82, 67.81, 96.59]]
    changeformer: [[92.05, 88.80, 90.40, 82.48, 99.04], [88.48, 84.94, 86.67, 76.48, 95.56], null]
    smdnet: [[92.71, 85.89, 90.99, 82.71, 99.17], [88.51, 88.46, 88.40, 80.91, 96.56], [89.13, 87.35, 88.47, 83.30, 99.29]]
smdnet-3:
  source: SMDNet, Table III
  errata: Its five-layer F1 on CDD is that of Table V's row without attention. Its F1 does not follow from precision and recall.
  datasets: [DSIFN-CD, CDD]
  columns: [precision, recall, f1, oa, weights]
  rows:
    4 layers: [[86.27, 86.27, 85.35, 95.90, 12.47], [82.51, 81.84, 81.81, 99.00, 12.47]]
    5 layers: [[88.46, 88.22, 87.40, 96.56, 20.12], [85.07, 85.03, 84.64, 99.18, 20.12]]
    6 layers: [[91.18, 89.48, 89.05, 97.67, 29.69], [89.88, 89.26, 89.20, 99.43, 29.69]]
smdnet-4:
  source: SMDNet, Table IV
  errata: &f1 Its F1 does not follow from its precision and recall.
  datasets: [CDD]
  columns: [precision, recall, f1, oa]
  rows:
    non-local: [[86.31, 86.78, 86.20, 99.24]]
    axial: [[86.30, 87.14, 86.33, 99.27]]
    eca: [[86.14, 87.85, 86.55, 99.27]]
    sa: [[89.13, 87.35, 88.47, 99.29]]
smdnet-5:
  source: SMDNet, Table V
  errata: *f1
  datasets: [CDD]
  columns: [precision, recall, f1, oa]
  rows:
    encoder: [[67.72, 82.96, 71.77, 98.68]]
    denoiser: [[81.39, 80.41, 80.97, 98.77]]
    encoder + denoiser: [[85.07, 85.04, 84.64, 99.19]]
    encoder + attention + denoiser: [[89.13, 87.35, 88.47, 99.29]]
smdnet-6:
  source: SMDNet, Table VI
  errata: *f1
  datasets: [CDD]
  columns: [precision, recall, f1, oa]
  rows:
    T = 500: [[84.82, 83.94, 83.77, 99.06]]
    T = 750: [[85.31, 85.10, 85.11, 99.10]]
    T = 1000: [[89.13, 87.35, 88.47, 99.29]]
