# What each track measures.
tracks:
  tagging: Classifying sounds from a few labelled clips and many unlabelled ones.
  enhancement: Removing noise from speech, with a speech recogniser as the teacher.
  reading: Recognising the phones of a read sentence as it is spoken, to find misread words.
  detection: Deciding whether a given word occurs in a window of speech.
# What each bundled recipe trains.
recipes:
  tagging:
    quick: The quick recipe trains a small convolutional network from scratch.
    pretrained: The pretrained recipe trains a small head on a frozen, pretrained encoder.
    paper: The paper recipe trains the Wide ResNet of Cances and Pellegrini from scratch.
# The evaluation corpora that share clips with a development corpus.
overlaps:
  esc50: ESC-50 contains the clips of ESC-10, a development corpus, so a fifth of it is not held out.
