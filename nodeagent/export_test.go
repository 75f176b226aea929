package nodeagent

// These let a test give an agent other drivers than those of the build.
var (
	RunWithRegistry = run
	DescribeDrivers = describeDrivers
	Registry        = registry
)
