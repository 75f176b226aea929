//go:build !linux

package diskroom

import (
	"errors"
	"os"
)

// SpaceAt always fails, since nodes run only on Linux.
func SpaceAt(string) (Space, error) { return Space{}, errors.ErrUnsupported }

func allocate(*os.File, int64) error { return errors.ErrUnsupported }

// WriteInPlace does nothing, since nodes run only on Linux.
func WriteInPlace(string) {}
