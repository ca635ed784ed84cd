"""A contestant of `nago auto`: CIFAR's ResNets, as deep as the time allows."""

import nago


@nago.register_family("resnets")
class ResNets(nago.Family):
    """ResNet-20, and ResNet-56 if its final training would have 20 epochs."""

    def candidates(self, conditions: nago.Conditions) -> list[nago.Candidate]:
        seconds = 20 * conditions.info.train_images * conditions.training_seconds(flops=2.5e8)
        names = ["resnet20", "resnet56"] if seconds < conditions.final_seconds else ["resnet20"]
        return [nago.Candidate(name, name, conditions.size_at(32)) for name in names]
