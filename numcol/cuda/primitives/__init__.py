"""What GPU kernels need below Python. All but those of tensor cores have twins for the simulator."""
