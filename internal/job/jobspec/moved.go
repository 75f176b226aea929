package jobspec

import "muster/internal/job"

// These belong to package job.
const (
	MaxSize          = job.MaxSize
	MaxCount         = job.MaxCount
	MaxAttempts      = job.MaxAttempts
	MaxPayload       = job.MaxPayload
	DefaultNamespace = job.DefaultNamespace
	DefaultPriority  = job.DefaultPriority
)

// CheckName belongs to package job.
var CheckName = job.CheckName
