"""A logit for "none of these", made with no row that has that answer.

A text that fits no label has no high logit, and its features share less with the mean of the training rows. Both are
linear in the features, so the rule is one more row of the head, which transformers and ONNX compute like any other.
"""

from torch import Tensor

from tiltyard.targets.familiarity import upper_bound
from tiltyard.targets.target import LinearLayer

# The new logit is this much higher for a text that shares nothing with the training rows than for an average one.
_DOMAIN_WEIGHT = 3.0


def with_none_output(layer: LinearLayer, column: int, features: Tensor, logits: Tensor, share: float) -> LinearLayer:
    """Return the layer with output `column` made to win on the `share` of rows that fit the other labels least.

    `features` and `logits` are those of rows that the layer was not trained on.
    """
    others = [index for index in range(len(layer.bias)) if index != column]
    mean = features.mean(0)
    towards_domain = _DOMAIN_WEIGHT * mean / mean.square().sum()

    # The logit starts from the mean of the others, since a softmax leaves their common level free.
    none_logits = logits[:, others].mean(1) - features @ towards_domain
    lead = upper_bound(none_logits - logits[:, others].amax(1), share)

    weight = layer.weight.clone()
    bias = layer.bias.clone()
    weight[column] = layer.weight[others].mean(0) - towards_domain
    bias[column] = layer.bias[others].mean() - lead
    return LinearLayer(weight, bias)
