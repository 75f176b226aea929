package pb

// AbsentVolumeAttribute names the attribute that a node has while a host volume of it is missing, or not mounted.
func AbsentVolumeAttribute(name string) string { return "host_volume." + name + ".absent" }
