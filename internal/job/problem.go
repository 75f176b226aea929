package job

// maxProblems bounds the errors, and also the warnings, of one spec.
const maxProblems = 100

// Kind marks the problems that a reader may want to word or place in its own way.
type Kind uint8

const (
	// BadValue is a problem with the value at the path.
	BadValue Kind = iota
	// Missing says that the field at the path is required, and is not set.
	Missing
	// NotAllowed says that this job cannot have the field at the path, whatever its value.
	NotAllowed
	// TooLarge says that the spec as a whole is larger than MaxSize.
	TooLarge
)

// Problem is an error or a warning about one field of a spec.
type Problem struct {
	Path    Path
	Kind    Kind
	Message string
	// Cause is the error behind the message, if it has more to tell. That of a
	// template is a *render.Error, which has a line within the template.
	Cause error
}

func (p Problem) String() string {
	if p.Path == "" {
		return p.Message
	}
	return string(p.Path) + ": " + p.Message
}

// Report holds what Complete has found. A spec with errors must not be used.
// A warning says that a setting has no effect, or not the effect that it suggests.
type Report struct {
	Errors, Warnings []Problem
}

func (r *Report) addError(p Problem) {
	if len(r.Errors) < maxProblems {
		r.Errors = append(r.Errors, p)
	}
}

func (r *Report) addWarning(p Problem) {
	if len(r.Warnings) < maxProblems {
		r.Warnings = append(r.Warnings, p)
	}
}
