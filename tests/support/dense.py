"""The models' formulas on dense matrices, from the users' tables and a dictionary of weights."""

import math

import numpy as np
import torch


def adjacency(tables, directed=False):
    """A[v, u] is the weight of the edge from u to v, in the order of the node table."""
    places = {key: place for place, key in enumerate(tables.nodes.id)}
    a = torch.zeros(len(places), len(places))
    a.features = torch.zeros(len(places), len(places), 2)
    for edge in tables.edges.itertuples():
        for u, v in [(edge.src, edge.dst), (edge.dst, edge.src)][: 1 if directed else 2]:
            a[places[v], places[u]] = float(getattr(edge, "weight", 1))
            a.features[places[v], places[u]] = torch.tensor(getattr(edge, "features", [0, 0]))
    return a


def features(tables):
    return torch.tensor(np.stack(tables.nodes.features))


def degrees(a):
    return torch.where(a.sum(1) > 0, a.sum(1), 1)


def laplacian(a):
    return torch.eye(len(a)) - a / (degrees(a)[:, None] * degrees(a)).sqrt()


def linear(h, w, name="linear"):
    return h @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def gcn(a, h, w, config):
    a = a + torch.eye(len(a))
    d = a.sum(1)
    spread = {"symmetric": a / (d[:, None] * d).sqrt(), "mean": a / d[:, None], "none": a}[config.norm]
    return linear(spread @ h, w)


def chebnet(a, h, w, config):
    top = torch.linalg.eigvalsh(laplacian(a))[-1] if config.lambda_max == "auto" else config.lambda_max
    scaled = 2 * laplacian(a) / top - torch.eye(len(a))
    polynomials = [torch.eye(len(a)), scaled]
    while len(polynomials) <= config.order:
        polynomials.append(2 * scaled @ polynomials[-1] - polynomials[-2])
    return linear(torch.cat([t @ h for t in polynomials[: config.order + 1]], 1), w)


def graphsage(a, h, w, config):
    if config.aggregator == "mean":
        return linear(torch.cat([h, a @ h / degrees(a)[:, None]], 1), w)
    sent = linear(h, w, "pool").relu() if config.aggregator == "pool" else h
    largest = [sent[row > 0].amax(0) if row.any() else torch.zeros(sent.shape[1]) for row in a]
    return linear(torch.cat([h, torch.stack(largest)], 1), w)


def powers(matrix, order):
    return [torch.linalg.matrix_power(matrix, k) for k in range(order + 1)]


def polynomial(a, h, w, config):
    stored = w["linear.weight"].chunk(config.order + 1, 1)
    weights = [(-1) ** k * sum(math.comb(j, k) * v for j, v in enumerate(stored)) for k in range(len(stored))]
    return (
        sum(p @ h @ w_k.T for p, w_k in zip(powers(laplacian(a), config.order), weights, strict=True))
        + w["linear.bias"]
    )


def gat(a, h, w, config):
    heads, near = [], (a + torch.eye(len(a))) > 0
    for z, of_source, of_destination in zip(
        linear(h, w).chunk(config.heads, 1), *w["attention"], strict=True
    ):
        scores = torch.nn.functional.leaky_relu((z @ of_destination)[:, None] + z @ of_source, 0.2)
        heads.append(scores.masked_fill(~near, -torch.inf).softmax(1) @ z)
    return (sum(heads) / len(heads) if len(w["bias"]) == heads[0].shape[1] else torch.cat(heads, 1)) + w[
        "bias"
    ]


def gin(a, h, w, config):
    return linear(linear((1 + w["epsilon"]) * h + a @ h, w, "first").relu(), w, "second")


def monet(a, h, w, config):
    of_destination, of_source = torch.meshgrid(degrees(a) ** -0.5, degrees(a) ** -0.5, indexing="ij")
    places, out = (
        linear(torch.stack([of_source, of_destination], 2), w, "coordinates").tanh(),
        linear(h, w, "own"),
    )
    for z, centre, sharpness in zip(
        linear(h, w, "others").chunk(config.heads, 1), w["centres"], w["sharpness"], strict=True
    ):
        out = (
            out
            + (a * torch.exp(-0.5 * (((places - centre) * sharpness) ** 2).sum(2))) @ z / degrees(a)[:, None]
        )
    return out


def mpnn(a, h, w, config):
    messages = linear(h, w, "destination")[:, None] + linear(h, w, "source")
    if "edge.weight" in w:
        messages = messages + linear(a.features, w, "edge")
    return linear(torch.cat([h, (a[:, :, None] * messages.relu()).sum(1)], 1), w, "update")


def spatial(a, h, w, config):
    own, others, counts = linear(h, w, "own"), linear(h, w, "others"), degrees((a > 0).float())[:, None]
    if config.norm == "learned":
        return own[:, :-1] + (a * torch.sigmoid(own[:, -1:] + others[:, -1]) / counts) @ others[:, :-1]
    return (
        own
        + a
        / {"mean": counts, "symmetric": (degrees(a)[:, None] * degrees(a)).sqrt(), "none": 1}[config.norm]
        @ others
    )


def nn4g(a, h, w, config):
    return linear(h, w, "own") + linear(a @ h, w, "others")


def dcnn(a, h, w, config):
    steps = zip(
        powers(a / degrees(a)[:, None], config.order), w["steps.weight"].chunk(config.order + 1), strict=True
    )
    terms = [(power @ h @ weight.T).relu() for power, weight in steps]
    return linear(sum(terms) if config.name == "dgc" else torch.cat(terms, 1), w)


dgc = dcnn


def fixed_point(a, x, w, config):
    weight = w["state.weight"] * (0.5 / w["state.weight"].abs().sum(1, keepdim=True)).clamp(max=1)
    h = torch.zeros(len(a), config.hidden)
    for step in range(config.max_hops):
        before, h = (
            h,
            torch.tanh(
                linear(x, w, "own") + a / degrees(a)[:, None] @ (linear(x, w, "others") + h @ weight.T)
            ),
        )
        if 0.5**step < config.tolerance:
            assert (h - before).abs().max() < config.tolerance
            break
    return h


def spectral(a, h, w, config):
    values, u = torch.linalg.eigh(laplacian(a))
    _, groups = values.round(decimals=4).unique(return_inverse=True)
    kept = groups < groups[config.eigenvectors]
    u, thetas = u[:, kept], w["theta"][:, groups[kept]]
    for layer in range(config.layers):
        mixed = linear(h.relu() if layer else h, w, f"mixes.{layer}")
        columns = [u @ torch.diag(theta) @ u.T @ x for theta, x in zip(thetas[layer].T, mixed.T, strict=True)]
        h = torch.stack(columns, 1) + w["bias"][layer]
    return h


def users_own(a, h, w, config):
    """Of the example in tests/support/own_model.py."""
    return linear(h, w, "module.fc_self") + linear(
        (a > 0) / degrees((a > 0).float())[:, None] @ h, w, "module.fc_neigh"
    )


def within(weights, prefix):
    return {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}


def outputs(a, h, weights, config):
    """The last layer's outputs, and that layer's input."""
    formula = globals().get(config.name, users_own)
    formulas = (
        [formula, lambda a, h, w, _: linear(h, w)]
        if config.name in ("fixed_point", "spectral")
        else [formula] * config.layers
    )
    for layer, formula in enumerate(formulas):
        out, joint = (
            formula(a, h, within(weights, f"layers.{layer}."), config),
            within(weights, f"joints.{layer}."),
        )
        skip = linear(h, joint, "project") if "project.weight" in joint else h
        if config.gate:
            gate = linear(torch.cat([out, skip], 1), joint, "gate").sigmoid()
            out = gate * out + (1 - gate) * skip
        elif config.residual:
            out = out + skip
        if layer + 1 == len(formulas):
            return out, h
        if config.layer_norm:
            out = torch.nn.functional.layer_norm(out, out.shape[1:], joint["norm.weight"], joint["norm.bias"])
        h = torch.cat([h, out.relu()], 1) if config.name == "nn4g" else out.relu()
