# Results as reported. The leaderboard shows them unranked, with each source's `difference` in the same row.
titles:
  esc10: ESC-10
  esc50: ESC-50
  urbansound8k: UrbanSound8K
  speech_commands: Speech Commands
  supervised: Supervised
  mean_teacher: Mean Teacher
  deep_co_training: Deep Co-Training
  fixmatch: FixMatch
  mixmatch: MixMatch
  remixmatch: ReMixMatch
  freematch: FreeMatch
  comatch: CoMatch
  ced_base: CED-Base
sources:
  - track: tagging
    citation: >-
      L. Cances and T. Pellegrini, "Comparison of Deep Co-Training and Mean-Teacher approaches for semi-supervised
      audio tagging", ICASSP 2021.
    recipe: paper
    difference: >-
      Wide ResNet 28-2, without pretraining or augmentation. Scored at the best epoch on the test fold, as a mean over
      uneven batches.
    accuracies:
      esc10:
        supervised: {10%: 67.81, 25%: 82.50, 50%: 88.28, 100%: 91.72}
        mean_teacher: {10%: 72.97, 25%: 85.16, 50%: 89.69}
        deep_co_training: {10%: 75.78, 25%: 89.22, 50%: 91.72}
      urbansound8k:
        supervised: {10%: 67.88, 25%: 72.23, 50%: 73.66, 100%: 74.44}
        mean_teacher: {10%: 67.75, 25%: 75.45, 50%: 74.87}
        deep_co_training: {10%: 72.64, 25%: 76.01, 50%: 76.85}
      speech_commands:
        supervised: {10%: 90.38, 25%: 92.89, 50%: 94.17, 100%: 95.58}
        mean_teacher: {10%: 91.49, 25%: 93.71, 50%: 94.72}
        deep_co_training: {10%: 93.82, 25%: 94.83, 50%: 94.89}
    remarks:
      speech_commands: The paper's test set has 4,890 clips; the official one for 35 words, used here, has 11,005.
    training_time: >-
      On a Quadro RTX 6000, the paper's Mean Teacher took up to five times as long as supervised training on all labels,
      and its Deep Co-Training six times.
  - track: tagging
    citation: >-
      L. Cances, E. Labbé and T. Pellegrini, "Comparison of semi-supervised deep learning algorithms for audio
      classification", EURASIP Journal on Audio, Speech, and Music Processing, 2022.
    difference: Wide ResNet 28-2, without pretraining, with the authors' own augmentation and scoring.
    accuracies:
      esc10:
        fixmatch: {10%: 86.67}
        remixmatch: {10%: 88.00}
      urbansound8k:
        mixmatch: {10%: 81.98}
      speech_commands:
        mixmatch: {10%: 96.75}
  - track: tagging
    citation: USB (microsoft/Semi-supervised-learning), results/usb_audio.csv, as 100 minus the error rate.
    difference: HuBERT-base, pretrained on speech and fine-tuned. Scored at the best epoch, on one split.
    accuracies:
      esc50:
        supervised: {5/class: 50.17, 10/class: 61.25}
        fixmatch: {5/class: 56.42, 10/class: 68.00}
        freematch: {5/class: 62.17, 10/class: 68.00}
        comatch: {5/class: 59.33, 10/class: 71.17}
      urbansound8k:
        supervised: {10/class: 57.35}
        fixmatch: {10/class: 59.98}
        freematch: {10/class: 58.42}
        comatch: {10/class: 70.37}
  - track: tagging
    citation: The k-nearest-neighbour table in the README of XiaoMi/dasheng.
    difference: A large pretrained encoder, frozen, with a k-nearest-neighbour classifier.
    accuracies:
      esc50:
        ced_base: {100%: 95.35}
      urbansound8k:
        ced_base: {100%: 87.06}
  - track: enhancement
    citation: &plantinga P. Plantinga, "Interpretable Knowledge Transfer for Machine Learning of Speech Tasks".
    difference: Full-size networks, on all 824 test pairs of VoiceBank+DEMAND.
    scores:
      Noisy: {PESQ: "1.97", "eSTOI, %": "78.7", "WER, %": "3.60", CSIG: "3.35", CBAK: "2.44", COVL: "2.63"}
      Wide ResNet: {PESQ: "2.94", "eSTOI, %": "86.5", "WER, %": "3.24"}
      Wide ResNet, mimic: {PESQ: "3.05", "eSTOI, %": "86.8", "WER, %": "3.06", CSIG: "4.36", CBAK: "3.51", COVL: "3.73"}
      Wide ResNet, joint: {PESQ: "3.08", "eSTOI, %": "86.6", "WER, %": "3.08"}
      Transformer: {PESQ: "2.72", "eSTOI, %": "84.8", "WER, %": "3.12"}
      Transformer, mimic: {PESQ: "2.92", "eSTOI, %": "85.3", "WER, %": "2.96"}
  - track: reading
    citation: *plantinga
    difference: On the OGI kids' corpus. F1 flags by phone errors, and delay is measured from the aligned BiGRU.
    scores:
      BiGRU, CTC: {"PER, %": "12.6", "F1, %": "61.2", "Delay, ms": "153"}
      BiGRU, CTC and alignment: {"PER, %": "13.3", "F1, %": "60.4", "Delay, ms": "0"}
      UniGRU, CTC: {"PER, %": "19.5", "F1, %": "54.7", "Delay, ms": "159"}
      UniGRU, taught by CTC: {"PER, %": "21.3"}
      UniGRU, taught by CTC and alignment: {"F1, %": "49.1", "Delay, ms": "24"}
      UniGRU, reversed: {"PER, %": "18.4", "F1, %": "56.7", "Delay, ms": "237"}
      UniGRU, reversed with alignment: {"PER, %": "19.0", "F1, %": "56.2", "Delay, ms": "162"}
  - track: detection
    citation: *plantinga
    difference: Another corpus, and other queries.
    scores:
      No encoder: {"F1, %": "90.9"}
      Frozen: {"F1, %": "92.4"}
      From scratch: {"F1, %": "95.1"}
      Fine-tuned: {"F1, %": "95.5"}
