package driver

import (
	"context"
	"errors"

	"muster/pb"
)

// ImageStore is a Driver whose tasks run from images, which it pulls and keeps. By itself it
// removes those that it has pulled and that have long been unused.
type ImageStore interface {
	// Pull gets the image that Prepare would, for a task that has no alloc yet. The task has only
	// its Ref, its names and its ImageSpec. The image is kept for as long as Config.IsLive holds of Ref.Alloc.
	Pull(ctx context.Context, t *Task, waiting func(string)) error
	// ImageSpec returns a task with only those of the given one's settings that say which image it has, and how to get that.
	ImageSpec(*pb.Task) *pb.Task
	// RemoveUnusedImages removes each image that the driver has pulled and that nothing needs
	// now. It returns those that it has removed, also with an error.
	RemoveUnusedImages(context.Context) ([]*pb.RemovedImage, error)
}

// RefusedError is the failure of a pull that another try is not going to cure, such as that of a wrong tag.
type RefusedError struct{ Err error }

func (e RefusedError) Error() string { return e.Err.Error() }
func (e RefusedError) Unwrap() error { return e.Err }

// IsRefusal reports whether an error is a RefusedError.
func IsRefusal(err error) bool {
	_, ok := errors.AsType[RefusedError](err)
	return ok
}

// ImageStores returns the drivers that keep images.
func (s *Set) ImageStores() []ImageStore {
	var stores []ImageStore
	for _, d := range s.drivers {
		if store, ok := d.(ImageStore); ok {
			stores = append(stores, store)
		}
	}
	return stores
}
