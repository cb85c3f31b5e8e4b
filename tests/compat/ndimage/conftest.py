def pytest_configure(config):
    for name in "skip_xp_backends", "xfail_xp_backends":
        config.addinivalue_line("markers", f"{name}: SciPy's, and without effect here")
