"""A regular package, because some libraries install their own `examples`, which would shadow a namespace package."""
