"""Reads the library functions that call back into the user's code, or that reach its attributes.

`map`, `sorted` and `getattr` need the reader itself. All others need only their arguments, and have
their rules in `library`.
"""

from abc import ABC

from convoyfl.flow.joins import library, sequences
from convoyfl.flow.joins.expressions import Expressions
from convoyfl.flow.joins.memory import Partial, lasting
from convoyfl.flow.joins.sequences import element, iterated
from convoyfl.flow.joins.values import OUTSIDE, UNKNOWN, Value, flat, per_site, row

Keywords = dict[str, Value]

_ANY_ATTRIBUTE = "<computed name>"  # where `getattr` and `setattr` meet if the name is not constant
_KEY = "<key>"  # the keyword under which an `attrgetter` or `itemgetter` keeps its argument


class Callbacks(Expressions, ABC):
    """The second layer of the reader."""

    def library_call(self, name: str, arguments: list[Value], keywords: Keywords) -> Value:
        """The result of a function that is not the user's, which is known by its name alone."""
        reading = self.reading
        match name, arguments:
            case "getattr", [owner, attribute, *_]:
                is_named = isinstance(attribute.known, str)
                return self.attribute(owner, attribute.known if is_named else _ANY_ATTRIBUTE)
            case "setattr", [owner, attribute, value] if lasting(owner) is not UNKNOWN:
                key = attribute.known if isinstance(attribute.known, str) else _ANY_ATTRIBUTE
                self.memory.writes[self.memory.slot(owner.known, key)] = value
                return OUTSIDE
            case "partial", [function, *leading]:
                return Value(known=Partial(function, leading, keywords))
            case "attrgetter" | "itemgetter", [key]:
                reader = getattr if name == "attrgetter" else _item_at
                return Value(known=Partial(Value(known=reader), [], {_KEY: key}))
            case _, [owner] if _KEY in keywords:
                return self.library_call(name, [owner, keywords[_KEY]], {})
            case "getitem" | "__getitem__" | "take" | "_item_at", [container, index]:
                return sequences.subscript(reading, container, index)
            case "map", [column, how] if column.axis:  # the method of a table's column
                if how.key:
                    return sequences.subscript(reading, how, column)
                return self._map(how, sequences.zipped(reading, [column]))
            case "map" | "tree_map" | "map_structure", [function, *lists] if lists:
                return self._map(function, sequences.zipped(reading, lists))
            case "map", [_, function, *lists] if lists:
                return self._map(function, sequences.zipped(reading, lists))
            case "starmap", [function, rows]:
                return self._map(function, rows)
            case "filter", [function, items]:
                if function.known is not None:
                    self._map(function, sequences.zipped(reading, [items]))
                return items.but(filtered=True, home=None)
            case "reduce", [function, items, *start]:
                return self._reduce(function, items, start[0] if start else None)
            case "sort", [items] if "dim" in keywords:  # torch's, which also gives the positions
                ordered = self.sort(items, {})
                order = self.library_call("argsort", [items], {})
                return Value(parts={0: ordered, 1: order, "values": ordered, "indices": order})
            case "sorted" | "sort", [items, *_]:
                return self.sort(items, keywords)
            case "max" | "min", [items] if "key" in keywords:
                self._map(keywords.pop("key"), sequences.zipped(reading, [items]))
        return library.result_of(library.Call(reading, name, arguments, keywords))

    def _map(self, function: Value, rows: Value) -> Value:
        """Call a function once for each row, with the row's parts as its arguments."""
        results: list[Value] = []

        def body() -> None:
            one = element(self.reading, rows)
            given = [sequences.inside(one, each) for each in one.parts.values()] or [one]
            results.append(self.call(function, given, {}))

        loop = self.repeat(rows.axis, body)
        if loop is None:
            return Value(item=results[-1], each=results[-1].each)
        return per_site(results[-1], loop.axis, filtered=rows.filtered)

    def _reduce(self, function: Value, items: Value, start: Value | None) -> Value:
        item = iterated(self.reading, items)
        slot = self.memory.slot(object(), "<accumulator>")
        self.memory.writes[slot] = start or item.but(each=False, home=None)

        def body() -> None:
            self.memory.writes[slot] = self.call(function, [self.memory.writes[slot], item], {})

        self.repeat(items.axis, body)
        return self.memory.writes[slot]

    def sort(self, items: Value, keywords: Keywords) -> Value:
        """The sorted list. It is `ranked` if what the sites reported decides the order."""
        item = order = iterated(self.reading, items)
        if "key" in keywords and keywords["key"].known is not None:
            keys = self._map(keywords["key"], Value(axis=items.axis, item=row(item)))
            order = element(self.reading, keys)
        order = order.parts.get(0, order)  # tuples are ordered by their first part
        is_ranked = flat(order).reported and not order.name_of
        if not items.axis:
            return Value(item=item, is_list=True, each=items.each)
        return per_site(item, items.axis, ranked=is_ranked, is_list=True, filtered=items.filtered)


def _item_at() -> None:
    """Stands for the function that `operator.itemgetter` makes. Only its name is used."""
