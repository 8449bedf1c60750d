"""The names that PyTorch, librosa, torchaudio, USB and the papers use for Semibreve's settings.

They are only suggested in the error for an unknown setting, and never accepted as aliases: units and ranges can
differ, as between `warmup_steps` and `warm_up`, which is a fraction of the run.
"""

import difflib
import re
from collections.abc import Collection

from semibreve.core.errors import find_similar_names

#: Maps a setting to its space-separated synonyms, which match regardless of case and punctuation.
#: A synonym of several settings suggests each one that exists, in this order.
SETTING_SYNONYMS = {
    # Features
    "sample_rate": "sr fs sampling_rate target_sr resample_rate new_freq",
    "clip_seconds": "duration max_duration max_length_seconds clip_length segment_length",
    "bands": "n_mels num_mels mels mel_bins n_mel_bins num_mel_bins n_filters",
    "fft": "n_fft fft_size fft_length win_length window_length window_size frame_length",
    "hop": "hop_length hop_size frame_shift frame_step",
    "floor_db": "top_db min_db amin",
    "peak_normalise": "peak_normalize peak_norm normalize_volume",
    "standardise": "normalize normalise normalization cmvn",
    # Splits
    "validation": "val_split val_size val_ratio val_fraction validation_split validation_fraction",
    "pool_skew": "imbalance_ratio imb_ratio ulb_imb_ratio",
    "outside_classes": "ood_ratio mismatch_ratio open_set",
    # Network and augmentation
    "network": "backbone net model model_name arch architecture",
    "encoder": "backbone pretrained use_pretrain pretrain_path feature_extractor",
    "fine_tune": "finetune unfreeze freeze freeze_encoder trainable",
    "encoder_learning_rate": "backbone_lr encoder_lr layer_decay",
    "width": "hidden_size hidden_dim d_model",
    "direction_width": "hidden_size hidden_dim",
    "gru_layers": "num_layers n_layers depth",
    "dropout": "drop_rate dropout_p p_drop",
    "augment": "spec_augment",
    "crop_frames": "crop crop_size crop_length target_length",
    "mask_fill": "mask_value",
    "augmentation": "transform transforms",
    "mixup": "mixup_alpha",
    # Optimization
    "steps": "max_steps num_steps n_steps total_steps num_training_steps num_train_iter max_iter iterations",
    "epochs": "max_epochs num_epochs n_epochs num_train_epochs",
    "batch_size": "bs train_batch_size per_device_train_batch_size",
    "unlabelled_ratio": "uratio mu",
    "learning_rate": "lr base_lr max_lr peak_lr",
    "warm_up": "warmup_steps warmup_epochs warmup_ratio num_warmup_steps num_warmup_iter pct_start",
    "weight_decay": "wd l2",
    "gradient_limit": "clip_grad clip_grad_norm grad_clip max_norm max_grad_norm gradient_clip_val",
    "averaging": "ema ema_decay ema_m ema_momentum model_ema polyak",
    # Hardware
    "precision": "amp use_amp autocast mixed_precision dtype bf16 fp16",
    "device": "gpu cuda accelerator",
    "threads": "num_workers workers num_threads n_threads n_jobs",
    "checkpoint_seconds": "save_steps save_interval checkpoint_interval",
    # Methods
    "decay": "ema ema_decay ema_m ema_momentum ema_p teacher_momentum",
    "threshold": "p_cutoff tau confidence confidence_threshold",
    "first_threshold": "p_cutoff tau confidence confidence_threshold threshold",
    "last_threshold": "p_cutoff tau confidence confidence_threshold threshold",
    "graph_threshold": "contrast_p_cutoff",
    "temperature": "T temp tau",
    "weight": "lambda lambda_u ulb_loss_ratio unsup_weight consistency_weight loss_weight",
    "agreement_weight": "lambda_u ulb_loss_ratio lambda_cot",
    "difference_weight": "lambda_diff",
    "graph_weight": "lambda_c contrast_loss_ratio",
    "instance_weight": "lambda_in in_loss_ratio",
    "entropy_weight": "ent_loss_ratio",
    "fairness_weight": "ent_loss_ratio",
    "unmixed_weight": "kl_loss_ratio",
    "reversal_weight": "rot_loss_ratio",
    "ramp": "ramp_up rampup_length rampup_epochs consistency_rampup unsup_warm_up",
    "align": "dist_align distribution_alignment",
    "alpha": "mixup_alpha",
    "memory": "K queue_size queue_batch bank_size memory_bank",
    "narrowing": "n_sigma",
    "radius_db": "eps epsilon vat_eps",
    "attack_db": "eps epsilon",
    "probe_db": "xi",
}


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def suggest_settings(name: str, known_names: Collection[str]) -> list[str]:
    """Return those of `known_names` that the unknown setting `name` may mean: by synonym, or else by spelling."""
    normalized_name = _normalize_name(name)
    if matches := [setting for setting in known_names if _normalize_name(setting) == normalized_name]:
        return matches
    settings = [
        setting
        for setting, synonyms in SETTING_SYNONYMS.items()
        if normalized_name in map(_normalize_name, [setting, *synonyms.split()])
    ]
    if not settings:
        return find_similar_names(name, known_names)
    if matches := [setting for setting in settings if setting in known_names]:
        return matches
    # The name has a meaning that does not apply here, so a loose match (`T` to `threads`) would mislead.
    return difflib.get_close_matches(name.lower(), known_names, n=1, cutoff=0.8)
