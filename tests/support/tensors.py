"""Tensors for worked examples, and their rows by site."""

import numpy as np

import sparsejax as sj
from support.oracle import channel, column, site_rows


def line(sites, values=None, **options):
    return sj.sparse_tensor(channel(sites if values is None else values), column(sites), **options)


def contents(x):
    features = np.asarray(x.features)
    return {site: features[row].tolist() for site, row in site_rows(x.grid).items()}
