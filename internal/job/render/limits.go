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
	maxOutput    = 16 << 20  // of the result, and of any text on the way to it
	maxWork      = 256 << 20 // bytes that all functions together may return
	maxTime      = 5 * time.Second
	maxDepth     = 100 // of actions, of templates that call templates, and of data
	maxQuestions = 2000
	maxName      = 512
)

// overLimit is an error for which no one line is to blame.
type overLimit string

func (o overLimit) Error() string { return string(o) }

var (
	errTooLong = overLimit(fmt.Sprintf("it makes more than %d MiB of text, which is the limit", maxOutput>>20))
	errTooMuch = overLimit(fmt.Sprintf("it makes more than %d MiB of values, which is the limit", maxWork>>20))
	errTooSlow = overLimit(fmt.Sprintf("it takes longer than %s, which is the limit", textfmt.Duration(maxTime)))
	errTooDeep = overLimit(fmt.Sprintf("its calls or its data are nested more than %d deep, which is the limit", maxDepth))
)

type budget struct {
	deadline time.Time
	bytes    int
	depth    int
}

func newBudget() budget { return budget{deadline: time.Now().Add(maxTime), bytes: maxWork} }

func (r *rendering) spend(bytes int) error {
	switch r.budget.bytes -= bytes; {
	case r.ctx.Err() != nil:
		return unanswered{r.ctx.Err()}
	case r.budget.bytes < 0:
		return errTooMuch
	case time.Now().After(r.budget.deadline):
		return errTooSlow
	}
	return nil
}

// The meters are added after parsing, so a template cannot call them itself.
const stepName, enterName, leaveName = "_step", "_enter", "_leave"

func (r *rendering) meters() template.FuncMap {
	nest := func(by int) func() (string, error) {
		return func() (string, error) {
			if r.budget.depth += by; r.budget.depth > maxDepth {
				return "", errTooDeep
			}
			return "", r.spend(0)
		}
	}
	return template.FuncMap{stepName: nest(0), enterName: nest(+1), leaveName: nest(-1)}
}

// metered returns f as a function that converts its arguments, and pays for its result.
func (r *rendering) metered(f reflect.Value) func(...any) (any, error) {
	return func(given ...any) (any, error) {
		if err := r.spend(0); err != nil {
			return nil, err
		}
		args, err := arguments(f.Type(), given)
		if err != nil {
			return nil, err
		}
		results := f.Call(args)
		if len(results) == 2 && !results[1].IsNil() {
			return nil, results[1].Interface().(error)
		}
		return results[0].Interface(), r.pay(results[0].Interface())
	}
}

func (r *rendering) pay(value any) error {
	weight, err := weigh(value, r.budget.bytes)
	if err != nil {
		return err
	}
	return r.spend(weight)
}

// weigh returns about how long a value is when it is printed, so a part that
// it holds twice counts twice. It gives up past limit.
func weigh(value any, limit int) (weight int, err error) {
	var visit func(v reflect.Value, depth int)
	visit = func(v reflect.Value, depth int) {
		switch weight += 2 * depth; {
		case depth > maxDepth:
			err = errTooDeep
		case weight > limit:
			err = errTooMuch
		}
		switch v.Kind() {
		case reflect.String:
			weight += v.Len()
		case reflect.Pointer, reflect.Interface:
			if i, ok := v.Interface().(*item); ok {
				weight += len(i.Value())
			}
			visit(v.Elem(), depth)
		case reflect.Slice:
			for i := 0; i < v.Len() && err == nil; i++ {
				visit(v.Index(i), depth+1)
			}
		case reflect.Map:
			for entry := v.MapRange(); entry.Next() && err == nil; {
				visit(entry.Key(), depth+1)
				visit(entry.Value(), depth+1)
			}
		case reflect.Struct:
			for i := range v.NumField() {
				if v.Field(i).CanInterface() {
					visit(v.Field(i), depth+1)
				}
			}
		default:
			weight += 8
		}
	}
	visit(reflect.ValueOf(value), 0)
	return weight, err
}

// fits is for a function to call before it makes count copies of something of that size.
func fits(count, size int) error {
	if count > 0 && size > maxOutput/count {
		return errTooLong
	}
	return nil
}

// printable checks that values can be printed that many times over.
func printable(times int, values ...any) error {
	weight, err := weigh(values, maxOutput)
	if err != nil {
		return errTooLong
	}
	return fits(times, weight)
}

func checkCount(f reflect.Type, given int) error {
	switch want := f.NumIn(); {
	case f.IsVariadic() && given < want-1:
		return faultf("it takes at least %s, not %d", textfmt.Count(want-1, "argument"), given)
	case !f.IsVariadic() && given != want:
		return faultf("it takes %s, not %d", textfmt.Count(want, "argument"), given)
	}
	return nil
}

func arguments(f reflect.Type, given []any) ([]reflect.Value, error) {
	if err := checkCount(f, len(given)); err != nil {
		return nil, err
	}
	args := make([]reflect.Value, len(given))
	for i, value := range given {
		want := f.In(min(i, f.NumIn()-1))
		if f.IsVariadic() && i >= f.NumIn()-1 {
			want = want.Elem()
		}
		if args[i] = convert(value, want); !args[i].IsValid() {
			return nil, faultf("argument %d must be %s, not %s", i+1, kindOf(want), kindOf(reflect.TypeOf(value)))
		}
	}
	return args, nil
}

// convert returns the zero Value if value cannot serve. A variable's item serves as text.
func convert(value any, want reflect.Type) reflect.Value {
	if i, ok := value.(*item); ok {
		value = i.Value()
	}
	switch v := reflect.ValueOf(value); {
	case value == nil:
		return reflect.Zero(want)
	case v.Type().AssignableTo(want):
		return v
	case want.Kind() == reflect.Int && (v.CanInt() || v.CanUint() || v.CanFloat()):
		return v.Convert(want)
	case want.Kind() == reflect.Slice && v.Kind() == reflect.Slice:
		list := reflect.MakeSlice(want, 0, v.Len())
		for i := range v.Len() {
			element := convert(v.Index(i).Interface(), want.Elem())
			if !element.IsValid() {
				return element
			}
			list = reflect.Append(list, element)
		}
		return list
	}
	return reflect.Value{}
}

func kindOf(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "text"
	case reflect.Bool:
		return "true or false"
	case reflect.Slice:
		return "a list of " + kindOf(t.Elem())
	case reflect.Map:
		return "a map"
	case reflect.Interface:
		return "anything"
	case reflect.Pointer, reflect.Struct:
		return "a record"
	default:
		return "a number"
	}
}
