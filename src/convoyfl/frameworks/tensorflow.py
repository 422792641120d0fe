"""TensorFlow."""

from convoyfl.codec.adapter import Adapter


class TensorFlow(Adapter):
    data_sets = ("tensorflow.python.data.ops.dataset_ops.DatasetV2",)


ADAPTER = TensorFlow()
