package render

import (
	"reflect"

	"muster/internal/base/textfmt"
)

// checkArgumentCount checks that a function of type f takes that many arguments.
func checkArgumentCount(f reflect.Type, given int) error {
	want := f.NumIn()
	switch {
	case f.IsVariadic() && given < want-1:
		return safeErrorf("it takes at least %s, not %d", textfmt.Count(want-1, "argument"), given)
	case !f.IsVariadic() && given != want:
		return safeErrorf("it takes %s, not %d", textfmt.Count(want, "argument"), given)
	default:
		return nil
	}
}

// convertArguments converts what a template gives to what a function of type f takes.
func convertArguments(f reflect.Type, given []any) ([]reflect.Value, error) {
	if err := checkArgumentCount(f, len(given)); err != nil {
		return nil, err
	}
	last := f.NumIn() - 1
	args := make([]reflect.Value, len(given))
	for i, value := range given {
		want := f.In(min(i, last))
		if f.IsVariadic() && i >= last {
			want = want.Elem()
		}
		arg, ok := convert(value, want)
		if !ok {
			return nil, safeErrorf("argument %d must be %s, not %s", i+1, describeType(want), describeType(reflect.TypeOf(value)))
		}
		args[i] = arg
	}
	return args, nil
}

// convert returns value as the type want, if it can serve as that. A variable's
// item serves as text, any number as an int, and a list if each of its elements does.
func convert(value any, want reflect.Type) (reflect.Value, bool) {
	if i, ok := value.(*item); ok {
		value = i.Value()
	}
	if value == nil {
		return reflect.Zero(want), true
	}

	v := reflect.ValueOf(value)
	isNumber := v.CanInt() || v.CanUint() || v.CanFloat()
	switch {
	case v.Type().AssignableTo(want):
		return v, true
	case want.Kind() == reflect.Int && isNumber:
		return v.Convert(want), true
	case want.Kind() == reflect.Slice && v.Kind() == reflect.Slice:
		list := reflect.MakeSlice(want, 0, v.Len())
		for i := range v.Len() {
			element, ok := convert(v.Index(i).Interface(), want.Elem())
			if !ok {
				return reflect.Value{}, false
			}
			list = reflect.Append(list, element)
		}
		return list, true
	default:
		return reflect.Value{}, false
	}
}

// describeType names a type for the author of a template.
func describeType(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "text"
	case reflect.Bool:
		return "true or false"
	case reflect.Slice:
		return "a list of " + describeType(t.Elem())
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
