"""What the racing writers import, so that each of their processes starts with it."""

import obstore.auth.boto3  # noqa: F401
import tensorboardX.record_writer  # noqa: F401
import torch._dynamo  # noqa: F401

from dist_gnn.kernels.backend import import_dgl

import_dgl()
