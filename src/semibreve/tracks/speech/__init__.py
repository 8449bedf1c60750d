"""Code shared by the speech tracks: the phone recogniser, CTC decoding and utterance batching."""
