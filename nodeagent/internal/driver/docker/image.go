package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/dustin/go-humanize"
	"github.com/moby/moby/api/pkg/authconfig"
	"github.com/moby/moby/api/types/jsonstream"
	"github.com/moby/moby/api/types/registry"
	"github.com/moby/moby/client"
	"golang.org/x/sys/unix"

	"muster/internal/base/textfmt"
	"muster/nodeagent/internal/allocdir"
	"muster/nodeagent/internal/driver"
	"muster/pb"
)

// progressInterval paces the reports of a pull's progress, each of which is a write to the cluster's store.
const progressInterval = 3 * time.Second

// Pull implements driver.ImageStore. An image that is loaded from the task's directory has to wait for the alloc.
func (d *Driver) Pull(ctx context.Context, t *driver.Task, waiting func(string)) error {
	if t.Spec.GetDocker().Load != "" {
		return nil
	}
	if err := d.awaitEngine(ctx, waiting); err != nil {
		return err
	}
	if err := d.ensureImage(ctx, t, waiting); err != nil {
		return err
	}
	return d.images.hold(ctx, imageHold{holder: t.Ref.Alloc, use: useOf(t), pulledAhead: true})
}

// ImageSpec implements driver.ImageStore.
func (d *Driver) ImageSpec(t *pb.Task) *pb.Task {
	spec := t.GetDocker()
	return &pb.Task{Driver: &pb.Task_Docker{Docker: &pb.Docker{
		Image:            spec.Image,
		Load:             spec.Load,
		ForcePull:        spec.ForcePull,
		ImagePullTimeout: spec.ImagePullTimeout,
		Auth:             spec.Auth,
		AuthSoftFail:     spec.AuthSoftFail,
	}}}
}

// ensureImage loads or pulls a task's image, unless the engine has it and it cannot have changed.
func (d *Driver) ensureImage(ctx context.Context, t *driver.Task, waiting func(string)) error {
	spec := t.Spec.GetDocker()
	name, err := reference.ParseNormalizedNamed(spec.Image)
	if err != nil {
		return driver.RefusedError{Err: fmt.Errorf("%q is not an image's name: %w", spec.Image, err)}
	}
	if err := d.images.hold(ctx, imageHold{holder: t.Ref.Alloc, use: useOf(t)}); err != nil {
		return err
	}

	// The task before this one has been stopped on the strength of that pull, so the start must not rest on the registry again.
	if t.Attempt == 1 && d.wasPulledAhead(t) && d.hasImage(ctx, spec.Image) {
		return nil
	}

	timeout := spec.ImagePullTimeout.AsDuration()
	tooSlow := fmt.Errorf("it took longer than the image_pull_timeout of %s", textfmt.Duration(timeout))
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, tooSlow)
	defer cancel()

	if spec.Load == "" {
		return d.pullIfNeeded(ctx, spec, name, waiting)
	}
	waiting("loading the image " + spec.Image)
	if err := d.load(ctx, t.Dir, spec.Load); err != nil {
		return fmt.Errorf("cannot load the image from %s: %s", spec.Load, engineMessage(err))
	}
	if !d.hasImage(ctx, spec.Image) {
		return fmt.Errorf("%s does not hold the image %s", spec.Load, spec.Image)
	}
	return nil
}

func (d *Driver) hasImage(ctx context.Context, image string) bool {
	_, err := d.engine().ImageInspect(ctx, image)
	return err == nil
}

// isLatest reports whether a name has the tag latest, or no tag, and no digest that pins it.
func isLatest(name reference.Named) bool {
	if _, pinned := name.(reference.Digested); pinned {
		return false
	}
	tagged, ok := reference.TagNameOnly(name).(reference.Tagged)
	return ok && tagged.Tag() == "latest"
}

func (d *Driver) pullIfNeeded(ctx context.Context, spec *pb.Docker, name reference.Named, waiting func(string)) error {
	localWillDo := d.hasImage(ctx, spec.Image) && !spec.ForcePull
	if localWillDo && !isLatest(name) {
		return nil
	}

	waiting("pulling the image " + spec.Image)
	auth, err := credentials(ctx, spec.Auth, reference.Domain(name))
	if err == nil {
		err = d.pull(ctx, spec.Image, auth, waiting)
	}
	if err != nil && spec.AuthSoftFail {
		err = d.pull(ctx, spec.Image, registry.AuthConfig{}, waiting)
	}
	if err == nil {
		return nil
	}

	if localWillDo {
		d.config.Log.Warn("cannot look for a newer image, so the node's own is used", "image", spec.Image, "error", err)
		return nil
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	advice := pullAdvice(err)
	err = fmt.Errorf("cannot pull the image %s: %s%s", spec.Image, engineMessage(err), advice)
	if advice != "" {
		return driver.RefusedError{Err: err}
	}
	return err
}

// pullAdvice says what to do about a pull that the registry has refused, and returns "" for any other failure.
// It also goes by the error's text, since one in the middle of a pull has no type.
func pullAdvice(err error) string {
	text := err.Error()
	if errdefs.IsUnauthorized(err) || strings.Contains(text, "unauthorized") || strings.Contains(text, "no basic auth") {
		return "; the registry wants other credentials, in the task's auth block or from a `docker login` on the node"
	}
	if isGone(err) || strings.Contains(text, "manifest unknown") {
		return "; it was not found, so check its name and tag"
	}
	return ""
}

// pull asks the registry once for all the tasks that want an image at the same time, with the same credentials.
func (d *Driver) pull(ctx context.Context, image string, auth registry.AuthConfig, waiting func(string)) error {
	encodedAuth, err := authconfig.Encode(auth)
	if err != nil {
		return err
	}
	download := func() error {
		body, err := d.engine().ImagePull(ctx, image, client.ImagePullOptions{RegistryAuth: encodedAuth})
		if err != nil {
			return err
		}
		defer body.Close()

		progress := &pullProgress{image: image, waiting: waiting, layers: map[string]jsonstream.Progress{}}
		return readProgress(body, progress.update)
	}
	return d.calls.do(ctx, image+" "+encodedAuth, func() error { return d.recordPull(ctx, image, download) })
}

// pullProgress sums up how far the layers of an image have been downloaded.
type pullProgress struct {
	image      string
	waiting    func(string)
	layers     map[string]jsonstream.Progress
	lastReport time.Time
}

func (p *pullProgress) update(m jsonstream.Message) {
	switch {
	case m.Status == "Downloading" && m.Progress != nil:
		p.layers[m.ID] = *m.Progress
	case m.Status == "Download complete":
		size := p.layers[m.ID].Total
		p.layers[m.ID] = jsonstream.Progress{Current: size, Total: size}
	}

	var done, total int64
	for _, layer := range p.layers {
		done += layer.Current
		total += max(layer.Total, layer.Current)
	}
	if total > 0 && time.Since(p.lastReport) > progressInterval {
		p.lastReport = time.Now()
		p.waiting(fmt.Sprintf("pulling the image %s: %s of %s", p.image, humanize.IBytes(uint64(done)), humanize.IBytes(uint64(total))))
	}
}

// load gives the engine an archive of images from the task's directory.
func (d *Driver) load(ctx context.Context, dir allocdir.TaskDir, path string) error {
	top, name := dir.Split(path)
	root, err := os.OpenRoot(top)
	if err != nil {
		return err
	}
	defer root.Close()

	// A task may have left a pipe in the file's place, which must not block the open.
	archive, err := root.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer archive.Close()
	if info, err := archive.Stat(); err != nil || !info.Mode().IsRegular() {
		return errors.New("it is not a file")
	}

	body, err := d.engine().ImageLoad(ctx, archive, client.ImageLoadWithQuiet(true))
	if err != nil {
		return err
	}
	defer body.Close()
	return readProgress(body, nil)
}

// readProgress reads the engine's messages about a long call, which is also where it
// tells of a failure. It passes each of the others to handle, unless that is nil.
func readProgress(body io.Reader, handle func(jsonstream.Message)) error {
	decoder := json.NewDecoder(body)
	for {
		var m jsonstream.Message
		err := decoder.Decode(&m)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case m.Error != nil:
			return errors.New(m.Error.Message)
		case handle != nil:
			handle(m)
		}
	}
}
