"""The models' formulas on dense matrices, from the users' tables and a dictionary of weights."""

import numpy as np
import torch


def adjacency(tables, directed=False):
    """A[v, u] is the weight of the edge from u to v, in the order of the node table."""
    places = {key: place for place, key in enumerate(tables.nodes.id)}
    a = torch.zeros(len(places), len(places))
    for edge in tables.edges.itertuples():
        for u, v in [(edge.src, edge.dst), (edge.dst, edge.src)][: 1 if directed else 2]:
            a[places[v], places[u]] = float(getattr(edge, "weight", 1))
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


def within(weights, prefix):
    return {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}


def outputs(a, h, weights, config):
    """The last layer's outputs, and the hidden layer before it."""
    for layer in range(config.layers):
        hidden = h.relu() if layer else h
        h = globals()[config.name](a, hidden, within(weights, f"layers.{layer}."), config)
    return h, hidden
