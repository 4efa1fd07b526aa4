"""The extension's ops as autograd functions. The choice of path is made before these."""
