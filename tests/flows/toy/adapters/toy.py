"""The one file that teaches convoyfl the toy library."""

import toy_library
from toy_library import Model, Vector

from convoyfl.codec.adapter import Adapter, AllowList, Parts, Switch
from convoyfl.codec.grammar import Recipe
from convoyfl.codec.views import extents_of
from convoyfl.recovery.kinds.base import Kind


def make_vector(numbers):
    return Vector(numbers)


class VectorKind(Kind):
    name = "toy.Vector"

    def held(self, value):
        return [value.numbers]

    def arguments(self, value):
        return [value.numbers]

    def make(self, numbers):
        return Vector(numbers)


class Toy(Adapter):
    tensors = ("toy_library.Vector",)
    allowed = AllowList(classes=r"toy_library\.Model", modules="toy_library")
    constructors = {"toy.vector": make_vector}  # noqa: RUF012
    kinds = {"toy_library.Vector": VectorKind()}  # noqa: RUF012
    switches = {  # noqa: RUF012
        "toy step": Switch(
            "toy_library",
            lambda toy: toy.settings["step"],
            lambda toy, step: toy.settings.update(step=step),
        )
    }

    def recipe(self, value):
        return Recipe(make_vector, (value.numbers,)) if type(value) is Vector else None

    def prepare_copy(self, value, memo, gradients):
        if type(value) is Vector:
            memo[id(value)] = Vector(value.numbers.copy())

    def extents(self, value):
        return extents_of(value.numbers)

    def to_array(self, tensor):
        return tensor.numbers

    def from_array(self, array, like):
        return Vector(array)

    def take_apart(self, value):
        if type(value) is not Model:
            return None
        return Parts(vars(value), lambda results: Model(**results))

    def generator_states(self):
        return {"toy": toy_library.noise["state"]}

    def restore_generators(self, states):
        toy_library.noise["state"] = states["toy"]

    def seed_generators(self, seed):
        toy_library.noise["state"] = seed


ADAPTER = Toy()
