package render

import (
	"fmt"
	"reflect"
	"text/template"
	"time"

	"muster/internal/base/textfmt"
)

// A template runs inside the agent, which must outlive any mistake in it.
const (
	maxOutput     = 16 << 20  // bytes of the result, and of any text on the way to it
	maxTotalBytes = 256 << 20 // bytes of the output and of all the functions' results together
	maxTime       = 5 * time.Second
	maxDepth      = 100 // of actions, of templates that call templates, and of data
	maxQueries    = 2000
	maxQueryName  = 512 // bytes
)

// These are about how many bytes a value takes, apart from any text that it points to.
const (
	numberSize       = 8
	stringHeaderSize = 16
)

// limitError says that a template has passed a limit. No one line is to blame for that.
type limitError string

func (e limitError) Error() string { return string(e) }

var (
	errOutputLimit = limitError(fmt.Sprintf("it makes more than %d MiB of text, which is the limit", maxOutput>>20))
	errTotalLimit  = limitError(fmt.Sprintf("it makes more than %d MiB of values, which is the limit", maxTotalBytes>>20))
	errTimeLimit   = limitError(fmt.Sprintf("it takes longer than %s, which is the limit", textfmt.Duration(maxTime)))
	errDepthLimit  = limitError(fmt.Sprintf("its calls or its data are nested more than %d deep, which is the limit", maxDepth))
)

// budget tracks one pass against the limits.
type budget struct {
	deadline  time.Time
	bytesLeft int
	depth     int // of the templates that are being executed
}

func newBudget() budget { return budget{deadline: time.Now().Add(maxTime), bytesLeft: maxTotalBytes} }

// checkBudget returns an error if the template must stop.
func (r *renderer) checkBudget() error {
	switch {
	case r.ctx.Err() != nil:
		return externalError{r.ctx.Err()}
	case r.budget.bytesLeft < 0:
		return errTotalLimit
	case time.Now().After(r.budget.deadline):
		return errTimeLimit
	default:
		return nil
	}
}

// charge takes some bytes from the budget, and checks it.
func (r *renderer) charge(bytes int) error {
	r.budget.bytesLeft -= bytes
	if maxTotalBytes-r.budget.bytesLeft > LargeBytes {
		if err := r.awaitRoom(); err != nil {
			return externalError{err}
		}
	}
	return r.checkBudget()
}

// chargeValue is charge for the size of a value.
func (r *renderer) chargeValue(value any) error {
	size, err := sizeOf(value, r.budget.bytesLeft)
	if err != nil {
		return err
	}
	return r.charge(size)
}

// These name the functions whose calls are inserted into a parsed template. They
// are defined only after parsing, so a template cannot call them itself.
const (
	stepHook  = "_step"  // at each turn of a loop
	enterHook = "_enter" // at the start of a template
	leaveHook = "_leave" // at its end
)

// hooks returns the functions with those names. They print nothing.
func (r *renderer) hooks() template.FuncMap {
	hook := func(depthChange int) func() (string, error) {
		return func() (string, error) {
			r.budget.depth += depthChange
			if r.budget.depth > maxDepth {
				return "", errDepthLimit
			}
			return "", r.checkBudget()
		}
	}
	return template.FuncMap{stepHook: hook(0), enterHook: hook(+1), leaveHook: hook(-1)}
}

// limited wraps a function to check the budget, convert the arguments, and charge for the result.
func (r *renderer) limited(f reflect.Value) func(...any) (any, error) {
	return func(given ...any) (any, error) {
		if err := r.checkBudget(); err != nil {
			return nil, err
		}
		args, err := convertArguments(f.Type(), given)
		if err != nil {
			return nil, err
		}

		results := f.Call(args)
		if len(results) == 2 && !results[1].IsNil() {
			return nil, results[1].Interface().(error)
		}
		result := results[0].Interface()
		return result, r.chargeValue(result)
	}
}

// sizeOf returns about how long a value is when it is printed, so a part that it
// holds twice counts twice. It gives up with an error once that passes limit.
func sizeOf(value any, limit int) (int, error) {
	s := sizer{limit: limit}
	s.add(reflect.ValueOf(value), 0)
	return s.size, s.err
}

type sizer struct {
	limit int
	size  int
	err   error
}

func (s *sizer) add(v reflect.Value, depth int) {
	s.size += 2 * depth // for the indentation of JSON or YAML
	switch {
	case depth > maxDepth:
		s.err = errDepthLimit
	case s.size > s.limit:
		s.err = errTotalLimit
	}

	switch v.Kind() {
	case reflect.String:
		s.size += v.Len()
	case reflect.Pointer, reflect.Interface:
		if i, ok := v.Interface().(*item); ok { // Its text is in an unexported field, which the walk skips.
			s.size += len(i.Value())
		}
		s.add(v.Elem(), depth)
	case reflect.Slice:
		for i := 0; i < v.Len() && s.err == nil; i++ {
			s.add(v.Index(i), depth+1)
		}
	case reflect.Map:
		entries := v.MapRange()
		for entries.Next() && s.err == nil {
			s.add(entries.Key(), depth+1)
			s.add(entries.Value(), depth+1)
		}
	case reflect.Struct:
		for i := range v.NumField() {
			if v.Field(i).CanInterface() {
				s.add(v.Field(i), depth+1)
			}
		}
	default:
		s.size += numberSize
	}
}

// checkCopies checks that count copies of something of that size fit in the
// output. A function whose result can be many times its arguments calls it
// first, since the result is charged for only when it has been made.
func checkCopies(count, size int) error {
	if count > 0 && size > maxOutput/count {
		return errOutputLimit
	}
	return nil
}

// checkPrintable checks that values fit in the output when they are printed that many times.
func checkPrintable(times int, values ...any) error {
	size, err := sizeOf(values, maxOutput)
	if err != nil {
		return errOutputLimit
	}
	return checkCopies(times, size)
}
