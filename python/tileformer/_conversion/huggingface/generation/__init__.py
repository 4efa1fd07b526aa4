"""The parts of `tileformer.generation`. Pickles name `layer.Layer`."""
