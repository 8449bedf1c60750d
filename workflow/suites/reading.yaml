# Knowledge distillation from a bidirectional to a streaming recogniser, and the four forms of word detection.
# It takes hours on two CPU cores.
datasets: [speechocean762]
methods:
  - {method: ctc, network: [unigru, bigru]}
  - {method: ctc_align, network: [unigru, bigru]}
  - {method: teacher_student, teacher: [ctc, ctc_align]}
  - {method: reversed_teacher_student, teacher_alignment: [0, 1]}
  - pretrained_teacher
  - {method: word_detection, form: [no_encoder, frozen, scratch, fine_tuned]}
recipe: quick
