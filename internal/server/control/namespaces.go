package control

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"

	"muster/internal/auth/caller"
	"muster/internal/base/textfmt"
	"muster/internal/job"
	"muster/pb"
	"muster/store"
)

const (
	maxPriority       = 100
	maxVolumePatterns = 200
)

var volumePattern = regexp.MustCompile(`^[^\s,?\[\]\\]{1,128}$`)

func namespaceView(state *store.State, name string) *pb.Namespace {
	settings := &pb.NamespaceRecord{}
	if stored := state.Namespace(name); stored != nil {
		settings = &pb.NamespaceRecord{
			Cpu: stored.Cpu, Memory: stored.Memory, Allocs: stored.Allocs, Allow: stored.Allow, Volumes: stored.Volumes,
		}
	}
	settings.MaxPriority = state.Namespace(name).PriorityLimit()

	use := state.NamespaceUse(name)
	return &pb.Namespace{
		Name:           name,
		Settings:       settings,
		CpuReserved:    float64(use.CPU),
		MemoryReserved: float64(use.Memory),
		Allocs:         uint32(use.Allocs),
		Jobs:           uint32(state.JobCount(name)),
		Variables:      uint32(state.VariableCount(name)),
		Tokens:         uint32(state.TokenCount(name)),
	}
}

func (s *Server) ListNamespaces(ctx context.Context, req *pb.ListNamespacesRequest) (*pb.ListNamespacesResponse, error) {
	p, err := newPage(req)
	if err != nil {
		return nil, err
	}
	return read(ctx, s, func(state *store.State) (*pb.ListNamespacesResponse, error) {
		names := filter(slices.Values(state.NamespaceNames()), caller.Of(ctx).Reaches)
		onPage := fillPage(p, names, func(name string) string { return name })
		views := mapSlice(onPage, func(name string) *pb.Namespace { return namespaceView(state, name) })
		return &pb.ListNamespacesResponse{Namespaces: views, NextPageToken: p.nextToken}, nil
	})
}

func (s *Server) GetNamespace(ctx context.Context, ref *pb.NamespaceRef) (*pb.Namespace, error) {
	if _, err := namespaceFor(ctx, ref.Name); err != nil {
		return nil, err
	}
	return read(ctx, s, func(state *store.State) (*pb.Namespace, error) {
		names := state.NamespaceNames()
		if !slices.Contains(names, ref.Name) && ref.Name != job.DefaultNamespace {
			advice := textfmt.Suggest(ref.Name, names, "; `muster namespace list` lists them")
			return nil, status.Errorf(codes.NotFound, "there is no namespace %q%s", ref.Name, advice)
		}
		return namespaceView(state, ref.Name), nil
	})
}

func (s *Server) UpdateNamespace(ctx context.Context, req *pb.UpdateNamespaceRequest) (*pb.Namespace, error) {
	if err := checkNamespaceUpdate(req); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	edit := func(record *pb.NamespaceRecord) string { return applyNamespaceUpdate(record, req) }
	if err := s.Store.UpdateNamespace(ctx, req.Name, byCaller(ctx), edit); err != nil {
		return nil, Status(err)
	}
	return s.GetNamespace(ctx, &pb.NamespaceRef{Name: req.Name})
}

func namespaceFields() protoreflect.FieldDescriptors {
	return (*pb.NamespaceRecord)(nil).ProtoReflect().Descriptor().Fields()
}

func checkNamespaceUpdate(req *pb.UpdateNamespaceRequest) error {
	if err := job.CheckName(req.Name); err != nil {
		return err
	}
	for _, name := range req.Clear {
		if namespaceFields().ByTextName(name) == nil {
			return fmt.Errorf("a namespace has no setting %.40q to clear", name)
		}
	}
	for _, what := range req.Settings.GetAllow() {
		if !slices.Contains(pb.Allowances, what) {
			return fmt.Errorf("allow takes %s, not %.40q%s", textfmt.JoinOr(pb.Allowances), what, textfmt.Suggest(what, pb.Allowances, ""))
		}
	}
	for _, pattern := range req.Settings.GetVolumes() {
		if !volumePattern.MatchString(pattern) {
			return fmt.Errorf("%.40q is not a volume's name, or a pattern such as shop-*", pattern)
		}
	}

	switch {
	case req.Settings.GetMaxPriority() > maxPriority:
		return fmt.Errorf("max_priority can be at most %d", maxPriority)
	case len(req.Settings.GetVolumes()) > maxVolumePatterns:
		return fmt.Errorf("volumes can have at most %d names; use a pattern such as shop-*", maxVolumePatterns)
	}
	return nil
}

// applyNamespaceUpdate edits a record, and says what it has set, as the command spells that.
func applyNamespaceUpdate(record *pb.NamespaceRecord, req *pb.UpdateNamespaceRequest) string {
	var changes []string
	edited, given := record.ProtoReflect(), req.Settings.ProtoReflect()
	for i := range namespaceFields().Len() {
		field := namespaceFields().Get(i)
		switch {
		case given.Has(field):
			edited.Set(field, given.Get(field))
			changes = append(changes, field.TextName()+"="+formatSetting(field, given.Get(field)))
		case slices.Contains(req.Clear, field.TextName()):
			edited.Clear(field)
			changes = append(changes, field.TextName()+"=")
		}
	}
	record.Allow = slices.Compact(slices.Sorted(slices.Values(record.Allow)))
	record.Volumes = slices.Compact(slices.Sorted(slices.Values(record.Volumes)))
	return strings.Join(changes, " ")
}

func formatSetting(field protoreflect.FieldDescriptor, value protoreflect.Value) string {
	if !field.IsList() {
		return value.String()
	}
	items := make([]string, value.List().Len())
	for i := range items {
		items[i] = value.List().Get(i).String()
	}
	return strings.Join(items, ",")
}

func (s *Server) DeleteNamespace(ctx context.Context, req *pb.NamespaceRef) (*pb.DeleteNamespaceResponse, error) {
	if _, err := s.GetNamespace(ctx, &pb.NamespaceRef{Name: req.Name}); err != nil {
		return nil, err
	}
	return &pb.DeleteNamespaceResponse{}, Status(s.Store.DeleteNamespace(ctx, req.Name, byCaller(ctx)))
}
