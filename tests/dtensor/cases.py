"""Runs the cases recorded from TensorFlow 2.22, in one process or as one client of several."""

import builtins
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from tickwise import dtensor
from tickwise.dtensor import Layout

CASES = list(map(json.loads, Path(__file__).with_suffix(".jsonl").read_text().splitlines()))


def reduction(function):
    return lambda x, axis=None, keepdims=False: function(x, axis, keepdims).to(x.dtype)


OPS = {
    "add": torch.add,
    "relu": torch.relu,
    "matmul": torch.matmul,
    "reduce_sum": reduction(torch.sum),
    "reduce_max": reduction(torch.amax),
    "reduce_mean": reduction(torch.mean),
    "transpose": lambda x, perm: x.permute(perm),
    "reshape": lambda x, shape: x.reshape(shape),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "slice": lambda x, begin, size: x[tuple(map(slice, begin, np.add(begin, size)))],
}


def tensor(entry):
    return torch.tensor(entry["data"], dtype=getattr(torch, entry["dtype"])).reshape(entry["shape"])


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def whole(value):
    replicated = Layout.replicated(dtensor.fetch_layout(value).mesh, value.ndim)
    return dtensor.unpack(dtensor.relayout(value, replicated))[0]


def device_numbers(entry):
    size = math.prod(size for _, size in entry["dims"])
    return entry.get("devices", range(8 if size < 0 else size))


def allows(case, clients):
    """Whether the case's meshes can be spread over this many processes."""
    meshes = [case["mesh"], case.get("to_mesh"), *(x.get("mesh") for x in case.get("inputs", ()))]
    return all(
        len(device_numbers(mesh)) % clients == 0 and mesh.get("client", [0, clients])[1] == clients
        for mesh in meshes
        if mesh
    )


def as_lists(value):
    return json.loads(json.dumps(value, default=np.ndarray.tolist))


class Runner:
    def __init__(self, case):
        self.case, self.expect = case, case["expect"]
        self.client, self.clients = dtensor.client_id(), dtensor.num_clients()

    def run(self):
        if self.case["kind"] != "error":
            return getattr(self, self.case["kind"])()
        # No expectation is there to look up, so a call that passes ends in a KeyError.
        with pytest.raises(getattr(builtins, self.expect["raises"])):
            getattr(self, self.case["call"])()

    def own(self, items):
        """This client's part of a list with an item for every device."""
        count = len(items)
        return items[
            count * self.client // self.clients : count * (self.client + 1) // self.clients
        ]

    def make_mesh(self, entry=None):
        entry = entry or self.case["mesh"]
        dims, name = entry["dims"], entry.get("name", "")
        devices = [f"CPU:{number}" for number in device_numbers(entry)]
        if self.clients > 1:
            return dtensor.create_distributed_mesh(dims, name, self.own(devices))
        if "client" not in entry:
            return dtensor.create_mesh(dims, name, devices)
        (client, clients), (names, shape) = entry["client"], zip(*dims, strict=True)
        ids = np.arange(len(devices))
        own = np.split(ids, clients)[client]
        return dtensor.Mesh(names, ids.reshape(shape), own, devices[: len(own)])

    def make_layout(self):
        return Layout(self.case["specs"], self.make_mesh())

    def placed(self, entry):
        if entry.get("specs") is None:
            return tensor(entry["value"])
        layout = Layout(entry["specs"], self.make_mesh(entry.get("mesh")))
        return dtensor.relayout(tensor(entry["value"]), layout)

    def call(self, function):
        if self.case.get("traced"):
            torch.jit.trace(lambda x: (function(), x + 1)[1], torch.zeros(1))
        return function()

    def check(self, found):
        expect = self.expect
        if expect.get("specs") is not None:
            assert dtensor.fetch_layout(found).sharding_specs == expect["specs"]
        if "components" in expect:
            assert_same(dtensor.unpack(found), self.own(list(map(tensor, expect["components"]))))
        else:
            assert_same(whole(found), tensor(expect["value"]))

    def unpack(self):
        value = self.placed(self.case)
        components = self.call(lambda: dtensor.unpack(value))
        self.check(value)
        again = dtensor.pack(components, dtensor.fetch_layout(value))
        dtensor.check_layout(again, self.make_layout())
        assert_same(whole(again), tensor(self.case["value"]))

    def pack(self):
        case, layout = self.case, self.make_layout()
        components = list(map(tensor, case["components"]))
        if "client" not in case["mesh"]:
            components = self.own(components)
        elif self.clients > 1 and self.client != case["mesh"]["client"][0]:
            value, mesh = tensor(case["global_value"]), layout.mesh
            components = [shard(value, layout, id) for id in mesh.local_device_ids()]
        packed = self.call(lambda: dtensor.pack(components, layout))
        assert list(packed.shape) == self.expect["shape"]
        assert_same(dtensor.unpack(packed), components)
        if "client" not in case["mesh"]:
            self.check(packed)
        elif self.clients > 1:
            assert_same(whole(packed), tensor(case["global_value"]))

    def relayout(self):
        target = Layout(self.case["to"], self.make_mesh(self.case.get("to_mesh")))
        self.check(dtensor.relayout(self.placed(self.case), target))

    def op(self):
        inputs = map(self.placed, self.case["inputs"])
        self.check(OPS[self.case["op"]](*inputs, **self.case.get("attrs", {})))

    def call_with_layout(self):
        case = self.case
        function, dtype = getattr(torch, case["fn"]), getattr(torch, case["dtype"])
        layout = self.make_layout()
        self.check(dtensor.call_with_layout(function, layout, case["shape"], dtype=dtype))

    def variable(self):
        variable = dtensor.DVariable(self.placed(self.case))
        for step in self.case["steps"]:
            getattr(variable, step["method"])(self.placed(step))
        self.check(variable)
        self.check(variable.read_value())

    def check_members(self, owner, special):
        for name, expected in self.expect.items():
            found = special[name] if name in special else getattr(owner, name)
            assert as_lists(found() if callable(found) else found) == expected, name
        assert type(owner).from_string(owner.to_string()) == owner

    def as_recorded(self):
        """Narrows the expectations, which are one process's, to what holds for this client."""
        viewer = self.case["mesh"].get("client", [None])[0]
        if self.clients > 1 and viewer != self.client:
            self.expect = {
                name: value
                for name, value in self.expect.items()
                if "local" not in name and name != "to_string"
            }

    def mesh(self):
        mesh = self.make_mesh()
        self.as_recorded()
        assert mesh.local_device_ids() == self.own(list(range(mesh.size))) or self.clients == 1
        special = {
            "dim_size": {dim: mesh.dim_size(dim) for dim in mesh.dim_names},
            "coords": [mesh.coords(id) for id in range(mesh.size)],
            "unravel_index": [mesh.unravel_index()[id] for id in range(mesh.size)],
        }
        self.check_members(mesh, special)

    def layout(self):
        layout = self.make_layout()
        self.as_recorded()
        indices = list(map(layout.offset_tuple_to_global_index, layout.offset_to_shard()))
        shards = list(map(layout.num_shards, range(layout.rank)))
        self.check_members(layout, {"num_shards": shards, "offset_tuple_to_global_index": indices})

    def mesh_call(self):
        getattr(self.make_mesh(), self.case["method"])(*self.case["args"])

    def layout_call(self):
        method, args = self.case["method"], self.case["args"]
        if "specs" in self.case:
            result = getattr(self.make_layout(), method)(*args)
        else:
            mesh = [] if method == "from_string" else [self.make_mesh()]
            result = getattr(Layout, method)(*mesh, *args)
        if isinstance(result, Layout):
            assert result.sharding_specs == self.expect["specs"]
        else:
            assert result == self.expect["result"]


def shard(value, layout, device_id):
    """What a device holds, straight from the definition."""
    location = np.unravel_index(device_id, layout.mesh.shape())
    dims = zip(layout.mesh.dim_names, layout.mesh.shape(), location, strict=True)
    for dim, size, at in dims:
        if dim in layout.sharding_specs:
            value = value.tensor_split(size, layout.sharding_specs.index(dim))[at]
    return value
