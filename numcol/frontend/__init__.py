"""From a public function's arguments to a call of a backend: checks, cached operations and dispatch."""
