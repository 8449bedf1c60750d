"""The baselines: the same work in plain PyTorch, in fp32 and with its defaults. Nothing here is slowed on purpose."""

import copy

import torch
from torch import nn
from torch.nn import functional


def make_conv_bn_layers(in_channels, out_channels, stride=1, kernel_size=3):
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
    ]


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        stride = out_channels // in_channels
        self.branch = nn.Sequential(
            *make_conv_bn_layers(in_channels, out_channels, stride),
            nn.ReLU(inplace=True),
            *make_conv_bn_layers(out_channels, out_channels),
        )
        self.shortcut = nn.Sequential(
            *(make_conv_bn_layers(in_channels, out_channels, stride, 1) if stride > 1 else [])
        )

    def forward(self, inputs):
        return functional.relu(self.branch(inputs) + self.shortcut(inputs), inplace=True)


class PlainWideResNet(nn.Sequential):
    def __init__(self, class_count):
        widths = [32] * 5 + [64] * 4 + [128] * 4
        super().__init__(
            *make_conv_bn_layers(1, 32),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
            *map(ResidualBlock, widths, widths[1:]),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(128, class_count),
        )

    def forward(self, clips):
        return super().forward(clips.unsqueeze(1))


class PlainBandCNN(nn.Module):
    def __init__(self, class_count):
        super().__init__()
        relu, pool = nn.ReLU(inplace=True), nn.MaxPool2d(2)
        self.layers = nn.Sequential(
            *(*make_conv_bn_layers(2, 16, 2), relu),
            *(*make_conv_bn_layers(16, 32), relu, pool),
            *(*make_conv_bn_layers(32, 32), relu),
            *(*make_conv_bn_layers(32, 64), relu, pool),
            *(*make_conv_bn_layers(64, 64), relu),
        )
        self.projection = nn.Sequential(nn.Conv1d(64 * 8, 128, 1, bias=False), nn.BatchNorm1d(128), relu)
        self.classifier = nn.Linear(384, class_count)

    def forward(self, clips):
        position = torch.linspace(-1, 1, clips.shape[-1], device=clips.device).expand_as(clips)
        feature_maps = self.layers(torch.stack([clips, position], 1))
        frames = torch.cat([self.projection(feature_maps.transpose(2, 3).flatten(1, 2)), feature_maps.mean(3)], 1)
        return self.classifier(torch.cat([frames.mean(2), frames.amax(2)], 1))


def copy_weights(source, target):
    target.load_state_dict(dict(zip(target.state_dict(), source.state_dict().values(), strict=True)))


class PlainTrainer:
    """One method's training step. Its batches are precomputed, so its time excludes sampling and augmentation."""

    def __init__(self, method, network_class, device):
        self.compute_loss = getattr(self, f"compute_{method}_loss")
        self.network, self.peer_network = (network_class(10).to(device) for _ in range(2))
        self.teacher = copy.deepcopy(self.network) if method == "mean_teacher" else None
        self.optimizer = torch.optim.Adam([*self.network.parameters(), *self.peer_network.parameters()])

    def take_step(self, batch):
        loss = self.compute_loss(batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if self.teacher:
            with torch.no_grad():
                for teacher_weight, weight in zip(self.teacher.parameters(), self.network.parameters(), strict=True):
                    teacher_weight.lerp_(weight, 0.001)

    def compute_supervised_loss(self, batch):
        return functional.cross_entropy(self.network(batch.labelled[0]), batch.labels)

    def compute_mean_teacher_loss(self, batch):
        views = batch.labelled[0], batch.unlabelled[0]
        logits = [self.network(clips) for clips in views]
        # Under `paper`, the consistency term covers only the unlabelled clips.
        first = 1 if isinstance(self.network, PlainWideResNet) else 0
        with torch.no_grad():
            targets = torch.cat([self.teacher(clips + torch.randn_like(clips)) for clips in views[first:]]).softmax(1)
        consistency = functional.mse_loss(torch.cat(logits[first:]).softmax(1), targets)
        return functional.cross_entropy(logits[0], batch.labels) + consistency

    def compute_fixmatch_loss(self, batch):
        with torch.no_grad():
            confidence, pseudo_labels = self.network(batch.unlabelled[0]).softmax(1).max(1)
        clip_losses = functional.cross_entropy(self.network(batch.unlabelled[1]), pseudo_labels, reduction="none")
        return self.compute_supervised_loss(batch) + (clip_losses * (confidence > 0.7)).mean()

    def make_fgsm_examples(self, network, clips, labels):
        clips = clips.clone().requires_grad_()
        logits = network.eval()(clips)
        functional.cross_entropy(logits, torch.cat([labels, logits[len(labels) :].argmax(1)])).backward()
        network.train()
        return clips.detach() + 0.02 * clips.grad.sign()

    def compute_deep_co_training_loss(self, batch):
        networks = self.network, self.peer_network
        labels = batch.labels.chunk(2)
        clips = [torch.cat([half, batch.unlabelled[0]]) for half in batch.labelled[0].chunk(2)]
        adversarial_clips = list(map(self.make_fgsm_examples, networks, clips, labels))
        labelled_count = len(labels[0])

        def compute_logits(network, inputs):
            return torch.cat([network(inputs[:labelled_count]), network(inputs[labelled_count:])])

        logits = list(map(compute_logits, networks, clips))
        probabilities, peer_probabilities = (network_logits.softmax(1) for network_logits in logits)
        entropies = [
            torch.special.entr(distribution[labelled_count:] + 1e-9).sum(1).mean()
            for distribution in ((probabilities + peer_probabilities) / 2, probabilities, peer_probabilities)
        ]
        supervised_loss = sum(
            functional.cross_entropy(network_logits[:labelled_count], network_labels)
            for network_logits, network_labels in zip(logits, labels, strict=True)
        )
        return (
            supervised_loss
            + entropies[0]
            - (entropies[1] + entropies[2]) / 2
            + functional.cross_entropy(compute_logits(self.peer_network, adversarial_clips[0]), probabilities) / 2
            + functional.cross_entropy(compute_logits(self.network, adversarial_clips[1]), peer_probabilities) / 2
        )


def extract_plain_features(paths, output_path, sample_rate, n_fft, hop_length, pooling):
    """Write float16 log-mel features of `paths` to `output_path`, sequentially with soundfile and torchaudio."""
    import soundfile
    import torchaudio

    mel_spectrogram = torchaudio.transforms.MelSpectrogram(sample_rate, n_fft, hop_length=hop_length, n_mels=64)
    amplitude_to_db = torchaudio.transforms.AmplitudeToDB()
    with open(output_path, "wb") as file:
        for path in paths:
            samples = torch.from_numpy(soundfile.read(path, dtype="float32")[0])
            power = mel_spectrogram(functional.pad(samples, (0, sample_rate - len(samples))))
            file.write(amplitude_to_db(functional.avg_pool1d(power, pooling)).half().numpy().tobytes())
