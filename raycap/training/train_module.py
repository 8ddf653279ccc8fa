"""What a phase trains, as one module for DDP and for checkpoints."""

from collections.abc import Collection

from torch import Tensor, nn

from raycap.data.loader.batches import Batch
from raycap.models.skeleton_key.decoders import Decoder, Losses, Refine, TeacherForcingOptions
from raycap.models.vision.encoder import GridEncoder


class TrainModule(nn.Module):
    """`parts` of the decoder learn, and so does `encoder` if there is one."""

    def __init__(
        self, decoder: Decoder, parts: Collection[str], encoder: GridEncoder | None
    ) -> None:
        super().__init__()
        self.decoder, self.parts, self.encoder = decoder, parts, encoder
        for part, module in decoder.named_children():
            module.requires_grad_(part in parts)
        if encoder:
            encoder.unfreeze()

    def learning(self) -> list[list[nn.Parameter]]:
        """The decoder's, and then the encoder's: each has its own learning rate."""
        modules = self.children()
        return [[weights for weights in m.parameters() if weights.requires_grad] for m in modules]

    def begin_step(self) -> None:
        # The encoder stays in evaluation mode. Batch statistics would differ from worker to
        # worker, and from the features that are cached afterwards.
        for part, module in self.decoder.named_children():
            module.train(part in self.parts)

    def forward(
        self, batch: Batch, inputs: Tensor, refine: Refine, teaching: TeacherForcingOptions
    ) -> Losses:
        """`inputs` are features, or pixels for an encoder that learns."""
        features = self.encoder(inputs) if self.encoder else inputs
        return self.decoder(batch, self.parts, refine, features, teaching)
